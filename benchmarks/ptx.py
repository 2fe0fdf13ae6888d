"""Large PTX.

The CPU time to parse 10 MB of generated PTX and rewrite it for vmap, beside ten times that for
1 MB. Linear time gives a ratio near 1.
"""

import time
from collections.abc import Iterator

from benchmarks.harness import Row
from jaxkern._ptx.parser import parse
from jaxkern._ptx.passes import rewrite
from jaxkern._ptx.passes.batch import Batch
from jaxkern._ptx.printer import to_text

NEEDS = "cpu"

_STEP = """.loc 1 {i} 3
$L{i}:
  add.s64 %rd{i}, %rd0, {i};
  ld.global.v2.f32 {{%f{i}, %f0}}, [%rd{i}+8];  // a comment
  mov.u32 %r{i}, %ctaid.y;
  {{ .reg .pred p; setp.gt.f32 p, %f{i}, 0f3F800000; @p bra $L{i}; }}
  fma.rn.f32 %f{i}, %f{i}, %f0, 0f40000000;
"""


def _seconds(size: int) -> float:
    count = size // len(_STEP.format(i=10000))
    ptx = (
        ".version 8.0\n.target sm_80\n.address_size 64\n.entry k(.param .u64 x) {\n"
        f".reg .b32 %r<{count}>, %f<{count}>; .reg .b64 %rd<{count}>; ld.param.u64 %rd0, [x];\n"
        f"{''.join(_STEP.format(i=i) for i in range(count))}}}"
    )
    start = time.process_time()
    rewritten = to_text(rewrite(parse(ptx), "k", batch=Batch(1, 1, ((0, 0),))))
    seconds = time.process_time() - start
    assert rewritten.count("[x") == rewritten.count("mad.lo.s64") == 1  # `x` moves by a stride.
    return seconds


def run() -> Iterator[Row]:
    small = _seconds(10**6)
    yield Row("Parse and rewrite 10 MB of PTX", _seconds(10**7), "10 x 1 MB", 10 * small, 0.5)
