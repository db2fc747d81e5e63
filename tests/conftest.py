import os

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
