"""The names of the splits, and the numbers that stand for them in arrays."""

SIDES = ("train", "val", "test")
SPLITS = (*SIDES, "predict")

TRAIN, VAL, TEST, PREDICT, NOWHERE = range(5)
