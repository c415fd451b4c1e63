# ModernBERT takes 8,192 tokens, and its tokenizer keeps letter case and every character, so that options
# which differ as text also differ as tokens. The encoder is the model that the tokenizer belongs to.
model:
  class_path: train.decisions.DecisionsModel
  init_args:
    lr: 5.0e-5
data:
  class_path: datamodules.DecisionsDataModule
  init_args:
    tokenizer: answerdotai/ModernBERT-base
    batch_size: 16
    # A plain classification table needs these three:
    # columns: {state: text, target: intent}
    # question: Which team should answer?
    # options: [billing, shipping, repairs]
trainer:
  max_epochs: 4
  gradient_clip_val: 1.0
