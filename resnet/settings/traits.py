"""What a declaration may say of its setting, so that no other file keeps a list of names."""

import enum


class Trait(enum.Enum):
    PATH = "is made absolute"
    LABEL_FILE = "is a file that stays relative to data_dir if it lies inside, and so moves with it"
    FOR_ONE_DATA_SET = "does not pass from a model folder or an export to other data"
    COUNTED = "is worked out again on every run, unless it is given"
    PREPROCESSING = "travels with the weights"
    COMPRESSION = "asks for other weights, so scores from before it changed do not count"
    CONFIDENCE = "is remembered in the model folder's confidence/"
    IN_EPOCHS = "shrinks with a schedule that is fitted to time_limit"
    HEEDED_BY_THE_SEARCH = "stays fixed in a search, where any other setting of a network or recipe asks for none"
    COMMAND_LINE_ONLY = "has a method or an argument of the Estimator in its place"
    NEEDS_MODEL_FOLDER = "has no effect on an export, though the other settings of a command have"
    FOR_EXPORTS_TOO = "has an effect on an export, though the other settings of a device have none"
