// Stands in for Thrust's default generator and its distributions, and gives the same numbers.
#pragma once
namespace thrust {
namespace random {

// Park and Miller's: the state is multiplied by `_Factor`, modulo 2^31 - 1.
template <unsigned _Factor> class __minimal_standard {
  static constexpr unsigned long long __modulus = 2147483647;
  unsigned __state;

 public:
  using result_type = unsigned;
  static constexpr unsigned min = 1, max = __modulus - 1, default_seed = 1;

  __device__ explicit __minimal_standard(unsigned __seed = default_seed) { seed(__seed); }
  __device__ void seed(unsigned __seed = default_seed) {
    __state = __seed % __modulus ? __seed % __modulus : 1;
  }
  __device__ unsigned operator()() { return __state = 1ull * __state * _Factor % __modulus; }
  __device__ void discard(unsigned long long __n) {
    for (unsigned long long __power = _Factor; __n; __n /= 2, __power = __power * __power % __modulus)
      if (__n % 2) __state = __state * __power % __modulus;
  }
};
using minstd_rand0 = __minimal_standard<16807>;
using minstd_rand = __minimal_standard<48271>;
using default_random_engine = minstd_rand;

template <class _Tp = double> struct uniform_real_distribution {
  using result_type = _Tp;
  _Tp __low, __high;

  __device__ explicit uniform_real_distribution(_Tp __a = 0, _Tp __b = 1) : __low(__a), __high(__b) {}
  template <class _Engine> __device__ _Tp operator()(_Engine& __engine) const {
    const _Tp __unit = _Tp(__engine() - _Engine::min) / (1 + _Tp(_Engine::max - _Engine::min));
    return __unit * (__high - __low) + __low;
  }
};

template <class _Tp = int> struct uniform_int_distribution {
  using result_type = _Tp;
  uniform_real_distribution<double> __real;

  __device__ uniform_int_distribution(_Tp __a, _Tp __b) : __real(__a, double(__b) + 1) {}
  template <class _Engine> __device__ _Tp operator()(_Engine& __engine) const {
    return _Tp(__real(__engine));
  }
};

}  // namespace random
using namespace random;
}  // namespace thrust
