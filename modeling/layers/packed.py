"""Linear layers whose weights stay packed."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from ..engine.engine import Engine, is_tracing
from ..engine.modules import known
from ..ops.weights import Matrix
from .basic import KeepsDtype
from .layouts import PackedLayout, StoredTensors, Unified

NO_WEIGHT = (
    "a packed layer has no `weight` to read or to merge into. Serve a LoRA unmerged, or merge it "
    "into the original checkpoint and quantise that"
)


class NoWeight(Tensor):
    """It tells a packed matrix's shape, dtype and device, and refuses all else."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: None = None,
    ) -> object:
        attribute = getattr(getattr(function, "__self__", None), "__name__", None)
        if attribute not in ("shape", "ndim", "dtype", "device", "is_meta", "requires_grad"):
            raise ValueError(NO_WEIGHT)
        return super().__torch_function__(function, types, args, kwargs)


class PackedContext(FunctionCtx):
    matrix: Matrix


class PackedProduct(torch.autograd.Function):
    """Unpacks again on the way back. Autograd would keep every unpacked matrix until then."""

    @staticmethod
    def forward(context: PackedContext, x: Tensor, matrix: Matrix, engine: Engine) -> Tensor:
        context.matrix = matrix
        return engine.kernels(x).linear(x, [matrix]).clone()  # an adapter may add to it in place

    @staticmethod
    def backward(context: PackedContext, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        matrix = context.matrix
        tiles = matrix.tiles(gradient.dtype)
        parts = gradient.split([tile.rows for tile in tiles], -1)
        total = gradient.new_zeros(*gradient.shape[:-1], matrix.columns, dtype=torch.float32)
        for part, tile in zip(parts, tiles):
            total += part @ tile.dense(gradient.dtype)
        return total if matrix.order is None else total[..., matrix.order.argsort()], None, None


@known("bits")
class PackedLinear(KeepsDtype, nn.Linear):
    """It passes for a linear layer, so that PEFT adapts it."""

    engine: Engine
    weight_packed: Tensor
    weight_scale: Tensor

    def __init__(
        self,
        linear: nn.Linear,
        layout: PackedLayout,
        bits: int,
        groups: int,
        scale_dtype: torch.dtype,
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.layout, self.bits, self.groups = layout, bits, groups
        dtypes = {"weight_scale": scale_dtype, "scales": scale_dtype, "weight_shape": torch.int64}
        for name, shape in self.stored_shapes().items():
            empty = torch.empty(shape, dtype=dtypes.get(name, torch.int32))
            self.register_parameter(name, nn.Parameter(empty, requires_grad=False))
        self.register_parameter("bias", linear.bias)

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.layout.shapes(self.out_features, self.in_features, self.bits, self.groups)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        like = next(weight for weight in self.parameters() if weight.is_floating_point())
        return like.new_empty(()).expand(self.out_features, self.in_features).as_subclass(NoWeight)

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad and not is_tracing():
            out = PackedProduct.apply(x, self.view(), self.engine)
        else:
            out = self.engine.kernels(x).linear(x, [self.view()])
        return out if self.bias is None else out + self.bias

    def view(self) -> Matrix:
        return Matrix(self.weight_packed.detach(), self.weight_scale.detach(), self.bits)

    def obstacle(self) -> str | None:
        return None if self.bias is None else "has a bias beside packed weights"


@known("is_repacked")
class RepackedLinear(PackedLinear):
    """Loads another layout and turns it into the kernels'. Its state dict has the stored one."""

    is_repacked = False
    order: Tensor | None

    def __init__(
        self,
        linear: nn.Linear,
        layout: PackedLayout,
        bits: int,
        groups: int,
        scale_dtype: torch.dtype,
    ) -> None:
        super().__init__(linear, layout, bits, groups, scale_dtype)
        self.register_state_dict_post_hook(_give_stored_layout)
        self.register_load_state_dict_pre_hook(_take_stored_layout)
        self.register_load_state_dict_post_hook(_repack_again)

    def repack(self) -> None:
        """Offloaded weights stay as they are stored, and are repacked at every call."""
        if not any(weight.is_meta for weight in self.parameters()):
            matrix = self.view()
            held = {
                "weight_packed": matrix.data,
                "weight_scale": matrix.scales,
                "order": matrix.order,
            }
            self.hold(held, is_repacked=True)

    def hold(self, tensors: dict[str, Tensor | None] | StoredTensors, is_repacked: bool) -> None:
        for name, _ in list(self.named_parameters()):
            if name != "bias":
                delattr(self, name)
        for name, tensor in tensors.items():
            weight = None if tensor is None else nn.Parameter(tensor, requires_grad=False)
            self.register_parameter(name, weight)
        self.is_repacked = is_repacked

    def view(self) -> Matrix:
        if self.is_repacked:
            has_zeros = self.weight_scale.shape[1] > self.groups
            return super().view()._replace(has_zeros=has_zeros, order=self.order)
        stored = {name: getattr(self, name).detach() for name in self.stored_shapes()}
        words, scales, zeros, order = self.layout.unified(stored, self.bits)
        has_zeros = bool((zeros != 1 << self.bits - 1).any())
        scales = torch.cat([scales, zeros.to(scales.dtype)], 1) if has_zeros else scales
        return Matrix(
            words.contiguous(), scales.contiguous(), self.bits, has_zeros=has_zeros, order=order
        )

    def as_stored(self) -> StoredTensors:
        matrix = self.view()
        unified = Unified(
            matrix.data, self.weight_scale.detach()[:, : self.groups], matrix.zeros(), matrix.order
        )
        return {
            name: tensor.contiguous()
            for name, tensor in self.layout.stored(unified, self.bits).items()
        }

    def obstacle(self) -> str | None:
        return super().obstacle() if self.is_repacked else "was offloaded when it was loaded"


def _give_stored_layout(
    module: RepackedLinear, state: StoredTensors, prefix: str, _: object
) -> None:
    if module.is_repacked:
        for name in ("weight_packed", "weight_scale", "order"):
            state.pop(prefix + name, None)
        state.update({prefix + name: tensor for name, tensor in module.as_stored().items()})


def _take_stored_layout(
    module: RepackedLinear, state: StoredTensors, prefix: str, *_: object
) -> None:
    if module.is_repacked and any(prefix + name in state for name in module.stored_shapes()):
        module.hold(module.as_stored(), is_repacked=False)


def _repack_again(module: RepackedLinear, _: object) -> None:
    if not module.is_repacked:
        module.repack()
