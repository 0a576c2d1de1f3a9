"""One spelling works in every command."""

import pytest

import ridgeline


@pytest.mark.parametrize("spelling", ["BF16", "bfloat16", " torch.bfloat16"])
def test_a_dtype_has_the_same_spellings_everywhere(spelling):
    assert ridgeline.gpus(dtype=spelling) == ridgeline.gpus(dtype="bf16")
    job = {"params": "1B", "gpu": "L4"}
    assert ridgeline.predict(**job, dtype=spelling) == ridgeline.predict(**job, dtype="bf16")
    with pytest.raises(ridgeline.RidgelineError, match="numpy has no dtype 'bf16'"):
        ridgeline.bench(backends="numpy", dtypes=spelling)
