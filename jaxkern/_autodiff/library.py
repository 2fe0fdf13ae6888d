"""The C++ that turns each function of CUDA's library into one instruction, and back.

    y = expf(x);     -- STAND_INS -->     jk.exp.f32 y, x;     -- body("exp", "f32") -->     ex2...

Under `-rdc=true`, and only then, a definition of our own replaces the library's `__nv_expf`,
whatever spelling or header led to it. The text follows the user's source, so its names start with
an underscore to stay clear of macros.
"""

from jaxkern._autodiff.rules import FUNCTIONS

SINE_AND_COSINE = "sincos"  # of a float, packed in 64 bits. It has no rule, so it is made last.

_TYPES = {"f32": ("float", "f", "f"), "f64": ("double", "", "d")}  # its suffix and constraint
_SINGLE_ONLY = {"fast_pow": "__nv_fast_powf", "frsqrt_rn": "__nv_frsqrt_rn"}

# Functions with several results, arrays or long integers, in terms of the others. F is the suffix.
_COMPOSED = """
void __nv_sincosF(T _x, T* _s, T* _c) { *_s = __nv_sinF(_x), *_c = __nv_cosF(_x); }
void __nv_sincospiF(T _x, T* _s, T* _c) { *_s = __nv_sinpiF(_x), *_c = __nv_cospiF(_x); }
T __nv_frexpF(T _x, int* _n) { return *_n = __nv_exponentF(_x), __nv_mantissaF(_x); }
T __nv_modfF(T _x, T* _w) { return *_w = (truncF)(_x), __nv_fractionF(_x); }
T __nv_remquoF(T _x, T _y, int* _q) {return *_q = __nv_quotientF(_x, _y), __nv_remainderF(_x, _y);}
long long __nv_llroundF(T _x) { return __nv_roundF(_x); }
T __nv_normF(int _n, const T* _p) { T _r = 0; while (_n--) _r = __nv_hypotF(_r, *_p++); return _r; }
T __nv_rnormF(int _n, const T* _p) { return 1 / __nv_normF(_n, _p); }
"""

# The bodies of those that CUDA does not have under that name. The arguments are a, b, ...
_BODIES = {
    "fast_pow": "return __powf(a, b);",
    "frsqrt_rn": "return __frsqrt_rn(a);",
    "powi": "return pow(a, b);",
    "fraction": "T whole; return modf(a, &whole);",
    "mantissa": "int n; return frexp(a, &n);",
    "exponent": "int n; frexp(a, &n); return n;",
    "quotient": "int q; remquo(a, b, &q); return q;",
    # The sum of 1 / (b + k) ^ (a + 1), term by term up to 16 and then by Euler and Maclaurin.
    "polygamma": """
        double x = b, sum = 0, scale = a % 2 ? 1 : -1;
        if (a == 0 && x < 0) sum = 3.141592653589793 * cospi(x) / sinpi(x), x = 1 - x;
        if (x < -1e6) return nan("");
        auto inverse = [=](double y) { double p = 1; for (int k = a; k--;) p /= y; return p; };
        for (; x < 16; x += 1) sum += inverse(x) / x;
        double power = inverse(x), term = power * (a + 1) / (x * x);
        sum += (a ? power / a : -log(x)) + power / (2 * x);
        const double series[] = {1 / 12., -1 / 720., 1 / 30240., -1 / 1209600., 1 / 47900160.,
                                 -691 / 1307674368000.};
        for (int k = 0; k < 6; ++k) {
          sum += series[k] * term;
          term *= (a + 2. * k + 2) * (a + 2. * k + 3) / (x * x);
        }
        for (int k = 2; k <= a; ++k) scale *= k;
        return scale * sum;""",
}


def _head(function: str, symbol: str, ctype: str, prefix: str) -> tuple[str, list[str]]:
    kinds, _, gives_int = FUNCTIONS[function]
    names = [prefix + letter for letter in "abcd"[: len(kinds)]]
    pairs = zip(kinds, names, strict=True)
    parameters = ", ".join(f"{ctype if kind == 'f' else 'int'} {name}" for kind, name in pairs)
    return f'extern "C" __device__ {"int" if gives_int else ctype} {symbol}({parameters})', names


def _stand_in(function: str, kind: str) -> str:
    ctype, suffix, constraint = _TYPES[kind]
    kinds, _, gives_int = FUNCTIONS[function]
    symbol = _SINGLE_ONLY.get(function, f"__nv_{function}{suffix}")
    head, names = _head(function, symbol, ctype, "_")
    operands = ", ".join(f"%{i}" for i in range(len(names) + 1))
    pairs = zip(kinds, names, strict=True)
    inputs = ", ".join(f'"{constraint if each == "f" else "r"}"({name})' for each, name in pairs)
    result, output = ("int", "r") if gives_int else (ctype, constraint)
    assembly = f'asm("jk.{function}.{kind} {operands};" : "={output}"(_r) : {inputs});'
    return f"{head} {{ {result} _r; {assembly} return _r; }}"


def stand_ins() -> str:
    lines = []
    for kind, (ctype, suffix, _) in _TYPES.items():
        lines += [_stand_in(f, kind) for f in FUNCTIONS if kind == "f32" or f not in _SINGLE_ONLY]
        composed = _COMPOSED.replace("F(", f"{suffix}(").replace("F)", f"{suffix})")
        lines += [
            f'extern "C" __device__ {x}' for x in composed.replace("T", ctype).split("\n") if x
        ]
    return "\n".join(["", *lines, ""])


def symbol(function: str, kind: str) -> str:
    return f"jaxkern_{function}_{kind}"


def body(function: str, kind: str) -> str:
    """A source that defines `symbol(function, kind)`, with the library's own code."""
    if function == SINE_AND_COSINE:
        return f"""extern "C" __device__ double {symbol(function, kind)}(float a) {{
          float s, c;
          sincosf(a, &s, &c);
          return __hiloint2double(__float_as_int(c), __float_as_int(s));
        }}"""
    ctype, suffix, _ = _TYPES[kind]
    head, names = _head(function, symbol(function, kind), ctype, "")
    text = _BODIES.get(function, f"return {function}{suffix}({', '.join(names)});")
    return f"typedef {ctype} T;\n{head} {{ {text} }}\n"
