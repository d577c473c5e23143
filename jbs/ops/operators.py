"""The functions behind BlockSparse's methods and operators."""

from jbs.ops.convert.api import transpose
from jbs.ops.coordinates.reductions import diagonal, total
from jbs.ops.elementwise.operators import map_stored, multiply, on_union, scale
from jbs.ops.matmul.api import matmul
from jbs.sparse.array import Operators

OPERATORS = Operators(
    transpose=transpose,
    matmul=matmul,
    map_stored=map_stored,
    on_union=on_union,
    multiply=multiply,
    scale=scale,
    sum=total,
    diagonal=diagonal,
)
