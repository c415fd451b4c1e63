from .encoder import Encoded as Encoded
from .encoder import Encoder as Encoder
from .module import DecisionsDataModule as DecisionsDataModule
from .questions import QTYPES as QTYPES
from .rows import NO_LABEL as NO_LABEL
from .rows import NO_LOGIT as NO_LOGIT
from .serving import answer_records as answer_records
