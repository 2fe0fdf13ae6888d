// Loads, stores and slopes for a kernel in which each thread maps a run of consecutive elements.
// It follows the user's source, so its names start with an underscore to stay clear of macros.
namespace __jk_map {

template <class _T, int _width>
struct alignas(sizeof(_T) * _width) _Run {
  _T _lanes[_width];
};

// Made from anything, it converts to the `_T` that has these bits.
template <class _T, unsigned long long... _words>
struct _Constant {
  template <class _Any>
  __device__ explicit _Constant(_Any) {}
  __device__ operator _T() const {
    const unsigned long long _bits[] = {_words...};
    _T _value;
    memcpy(&_value, _bits, sizeof _value);
    return _value;
  }
};

// Adjacent axes that an input shares with the output. They hold `_size` elements, or all that
// remain if that is 0, and each is `_period` apart in the output and `_stride` in the input.
template <unsigned long long _period, unsigned long long _size, unsigned long long _stride>
struct _Axes {
  template <int _width>
  static constexpr bool _dense = _period == 1 && _size % _width == 0;
  template <int _width>
  static constexpr bool _constant = _period % _width == 0;

  template <class _Index>
  __device__ static _Index _offset(_Index _i) {
    _i /= _Index(_period);
    if constexpr (_size != 0) _i %= _Index(_size);
    return _i * _Index(_stride);
  }
};

// The inputs for outputs `_first` and on. Lanes past `_end` repeat the last element, so that the
// function never sees a value that the user did not pass.
template <int _width, class... _All, class _T, class _Index>
__device__ __forceinline__ _Run<_T, _width> _load(const _T* _x, _Index _first, _Index _end) {
  constexpr bool _repeats = (_All::template _constant<_width> && ...);
  if constexpr (!_repeats && (_All::template _dense<_width> || ...)) {
    if (_first + _width <= _end) {
      return *reinterpret_cast<const _Run<_T, _width>*>(_x + (_All::_offset(_first) + ...));
    }
  }
  _Run<_T, _width> _run;
#pragma unroll
  for (int _j = 0; _j < _width; ++_j) {
    [[maybe_unused]] _Index _i = _repeats ? _first : _first + _j < _end ? _first + _j : _end - 1;
    _run._lanes[_j] = _x[(_All::_offset(_i) + ... + 0)];
  }
  return _run;
}

template <class _T, int _width, class _Index>
__device__ __forceinline__ void _store(_T* _y, _Index _first, _Index _end, _Run<_T, _width> _run) {
  if (_first + _width <= _end) {
    *reinterpret_cast<_Run<_T, _width>*>(_y + _first) = _run;
    return;
  }
#pragma unroll
  for (int _j = 0; _j < _width - 1; ++_j) {
    if (_first + _j < _end) _y[_first + _j] = _run._lanes[_j];
  }
}

// Only the compilation that derivatives are made from is relocatable. No other may hold `jk.seed`
// or `jk.slope`, which are not PTX.
#ifdef __CUDACC_RDC__
constexpr bool _derives = true;
#else
constexpr bool _derives = false;
#endif

// `_x`, in whose `_part` the tangent number `_k` starts at 1. Its parts are `_Real`s.
template <class _Real, int _k, int _part, class _T>
__device__ __forceinline__ _T _seed(_T _x, bool _is_wanted) {
  if constexpr (_derives) {
    _Real& _r = reinterpret_cast<_Real*>(&_x)[_part];
    if (!_is_wanted) return _x;
    if constexpr (sizeof(_Real) == 4)
      asm("jk.seed.f32 %0, %1, %2;" : "=f"(_r) : "f"(_r), "n"(_k));
    else
      asm("jk.seed.f64 %0, %1, %2;" : "=d"(_r) : "d"(_r), "n"(_k));
  }
  return _x;
}

// The tangent number `_k` of `_v`, which is a `_Real` or a complex number of two.
template <class _Real, int _k, class _T>
__device__ __forceinline__ _T _slope(_T _v, bool& _has_nan) {
  if constexpr (_derives && sizeof(_T) > sizeof(_Real)) {
    _Real* _parts = reinterpret_cast<_Real*>(&_v);
    _parts[0] = _slope<_Real, _k>(_parts[0], _has_nan);
    _parts[1] = _slope<_Real, _k>(_parts[1], _has_nan);
  } else if constexpr (_derives) {
    if constexpr (sizeof(_Real) == 4)
      asm("jk.slope.f32 %0, %1, %2;" : "=f"(_v) : "f"(_v), "n"(_k));
    else
      asm("jk.slope.f64 %0, %1, %2;" : "=d"(_v) : "d"(_v), "n"(_k));
    _has_nan |= _v != _v;
  }
  return _v;
}

}  // namespace __jk_map
