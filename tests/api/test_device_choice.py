import pytest
from tiny import ERNIE

from exaone_ernie.loading import device_map_for
from exaone_ernie.modeling.checkpoint.files import Checkpoint


@pytest.mark.parametrize(
    ("room", "dtype", "wanted"),
    [([], "auto", "auto"), ([1, 2], "auto", "cuda:1"), ([1, 1], "auto", "auto"), ([2, 2], "float32", "auto")],
)
def test_commands_take_one_gpu_if_the_model_fits_it(checkpoint, monkeypatch, room, dtype, wanted):
    size = sum(file.stat().st_size for file in checkpoint(ERNIE).glob("*.safetensors"))
    monkeypatch.setattr("torch.cuda.device_count", lambda: len(room))
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda index: (room[index] * size, 0))
    assert device_map_for(Checkpoint(checkpoint(ERNIE)), dtype) == wanted
