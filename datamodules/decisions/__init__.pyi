from .encoder import Encoded as Encoded
from .encoder import Encoder as Encoder
from .module import DecisionsDataModule as DecisionsDataModule
from .questions import QTYPES as QTYPES
from .source import NO_LABEL as NO_LABEL
from .source import NO_LOGIT as NO_LOGIT
