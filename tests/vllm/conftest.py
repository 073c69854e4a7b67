import os

os.environ["FUSENORM_LAYERS"] = "1"
