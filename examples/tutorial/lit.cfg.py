import lit.formats

config = globals()["config"]  # lit provides it
config.name = "tutorial"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
