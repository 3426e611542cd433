"""Every blob of one forward pass, against real Caffe's."""

import numpy as np
import pytest
import torch

import hpcdl
from tests.support import ROOT

CASES = sorted((ROOT / "tests/goldens/forward").iterdir())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_forward_matches_caffe(case, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    inputs = {k: torch.from_numpy(v).to(device) for k, v in np.load(case / "inputs.npz").items()}
    expected = dict(np.load(case / "expected.npz"))

    def load():
        return hpcdl.load_net(case / "net.prototxt", case / "weights.caffemodel").to(device)

    net = load()
    assert net.blob_shapes == {name: blob.shape for name, blob in expected.items()}
    # Asking for outputs only is the path that works in place.
    for blobs in (net(inputs), load().run(inputs, net.outputs)):
        for name, blob in blobs.items():
            np.testing.assert_allclose(
                blob.detach().cpu(), expected[name], rtol=1e-4, atol=1e-4, err_msg=name
            )
