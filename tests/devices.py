import os

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
on_the_cpu = pytest.mark.skipif(INTERPRETED, reason="takes no device, and has already run outside the interpreter")
