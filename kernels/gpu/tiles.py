"""The size of each kernel's tiles, from the shapes and the chip."""

import attrs

# A product is compiled once for each class of batch: up to 16 rows, up to 64, up to 256, and any more.
ROW_CLASSES = (16, 64, 256, 2048)
# A weight with fewer columns than this cannot fill a GPU with tiles of a good size, so its K is cut into parts.
NARROW, MAX_PARTS, MIN_PART = 16384, 4, 512


@attrs.frozen
class Chip:
    num_cores: int = 132
    shared_bytes: int = 227 << 10  # that one program may have


def padded(size: int) -> int:
    """Round up to a size that `tl.dot` accepts: a power of two, and at least 16."""
    return max(1 << (size - 1).bit_length(), 16)


@attrs.frozen
class Product:
    """All that the choice of a product's tiles may depend on."""

    rows: int  # one of ROW_CLASSES
    columns: int
    inputs: int
    itemsize: int = 2
    is_quantized: bool = False
    has_experts: bool = False

    # These two decide the order of a row's sum, so they must not look at `rows`.
    @property
    def bk(self) -> int:
        return min(128 // self.itemsize, padded(self.inputs))

    @property
    def part(self) -> int:
        """The length of each part of K, or 0 if it is whole."""
        count = min(self.inputs // MIN_PART, MAX_PARTS)
        if count < 2 or self.columns >= NARROW or self.has_experts:
            return 0
        return -(-self.inputs // (count * self.bk)) * self.bk

    @property
    def num_parts(self) -> int:
        return -(-self.inputs // self.part) if self.part else 1


@attrs.frozen
class Tiles:
    """How to run a product. No choice here changes a bit of its result."""

    bm: int
    bn: int
    num_warps: int
    num_stages: int
    spread: bool = False  # a program for each part of K


def row_class(num_rows: int) -> int:
    return next((size for size in ROW_CLASSES if num_rows <= size), ROW_CLASSES[-1])


def product_tiles(chip: Chip, product: Product) -> Tiles:
    """A guess, for a product that has not been tuned."""
    bm = min(product.rows, 128)
    # Spreading costs a launch of `finish`. The smallest batches fill the GPU with narrow tiles instead.
    spread = product.num_parts > 1 and product.rows in (64, 256)
    # A product of few rows is bound by memory, and needs several programs on every core to hide the latency.
    wanted = {16: 2 * chip.num_cores, 64: chip.num_cores}.get(bm, 1) / (product.num_parts if spread else 1)
    bn = next((size for size in (128, 64, 32) if product.columns >= wanted * size), 16)
    room = chip.shared_bytes // ((bm + bn) * product.bk * product.itemsize)
    stages = max(min(room - 1, 8 if bm == 16 else 4), 3)  # with fewer than three, nothing is prefetched
    warps = 8 if bm * bn > 64 * 128 else 4 if bn > 16 else 2
    return Tiles(bm=bm, bn=bn, num_warps=warps, num_stages=stages, spread=spread)


def attention_tiles(
    chip: Chip, group: int, head_dim: int, itemsize: int, widens: bool = False
) -> dict[str, int]:
    """The same for every step, since the order of a sum across a tile follows its shape.

    It `widens` if the cache is not of the queries' type, which takes more registers.
    """
    bd, group_block = padded(head_dim), 1 << (group - 1).bit_length()
    is_narrow, is_hopper = bd * itemsize <= 256, chip.shared_bytes >= Chip().shared_bytes
    # Before Hopper a product's operands are all in registers, and 64 queries would spill some.
    bm = 64 if is_narrow and is_hopper else 32
    bn, warps = 64 if is_narrow and (is_hopper or not widens) else 32, 4
    if bd > 256:  # the sums alone would fill the registers of four warps
        bm, bn, warps = 16, 32 if is_hopper else 16, 8
    bm = max(bm, group_block)
    # Triton shares the stages between reading the block table and reading the blocks. It takes five for the
    # next tile's KV to be on its way during this tile's softmax.
    stages = 5 if 6 * bn * bd * itemsize <= chip.shared_bytes else 3
    return {"GROUP_BLOCK": group_block, "BM": bm, "BN": bn, "BD": bd, "num_warps": warps, "num_stages": stages}
