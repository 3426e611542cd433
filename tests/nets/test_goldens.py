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


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_gradients_on_a_gpu_equal_the_cpus(case, layout, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def gradients(device):
        net = hpcdl.load_net(case / "net.prototxt", case / "weights.caffemodel").to(device)
        net.use_memory_format(layout)
        arrays = np.load(case / "inputs.npz")
        inputs = {k: torch.tensor(v, device=device, requires_grad=True) for k, v in arrays.items()}
        draws = torch.Generator().manual_seed(0)
        blobs = [blob for blob in net(inputs).values() if blob.requires_grad]
        sum((x * torch.randn(x.shape, generator=draws).to(device)).sum() for x in blobs).backward()
        leaves = inputs | dict(net.named_parameters())
        return {name: leaf.grad.cpu() for name, leaf in leaves.items() if leaf.grad is not None}

    torch.testing.assert_close(gradients("cuda"), gradients("cpu"), rtol=1e-3, atol=1e-3)
