/* The three workloads of ensembles.py, vectorised by hand across 64 members.
 *
 * One xoshiro256++ stream a member, and Box-Muller from polynomials. Integers become doubles by
 * their bit patterns, since AVX2 has no such conversion and the loops would stay scalar.
 */
#include <math.h>
#include <stdint.h>
#include <string.h>

#define LANES 64
#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define FOR(i, n) for (int i = 0; i < (n); i++)
#define UNROLLED _Pragma("GCC unroll 16")

typedef struct { uint64_t word[4][LANES] ALIGNED; } Streams;

INLINE double as_double(uint64_t bits) { double x; memcpy(&x, &bits, 8); return x; }
INLINE uint64_t as_bits(double x) { uint64_t bits; memcpy(&bits, &x, 8); return bits; }
INLINE uint64_t rotate(uint64_t x, int k) { return x << k | x >> (64 - k); }
INLINE double unit(uint64_t bits) { return as_double(bits >> 12 | 0x3ffull << 52) - (1 - 0x1p-53); }

static void seed(Streams *streams, uint64_t block) { /* splitmix64 */
    uint64_t x = block * 4 * LANES * 0x9e3779b97f4a7c15u;
    FOR(k, 4) FOR(l, LANES) {
        uint64_t z = (x += 0x9e3779b97f4a7c15u);
        z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
        z = (z ^ z >> 27) * 0x94d049bb133111ebu;
        streams->word[k][l] = z ^ z >> 31;
    }
}

INLINE uint64_t next(Streams *s, int l) {
    uint64_t a = s->word[0][l], b = s->word[1][l], c = s->word[2][l], d = s->word[3][l];
    uint64_t result = rotate(a + d, 23) + a;
    c ^= a, d ^= b;
    s->word[0][l] = a ^ d, s->word[1][l] = b ^ c, s->word[2][l] = c ^ b << 17, s->word[3][l] = rotate(d, 45);
    return result;
}

INLINE void normals(Streams *streams, double *restrict z) { /* fills z[0 .. 2 LANES) */
    static const double sine[] = {1, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800,
                                  1. / 6227020800, -1. / 1307674368000};
    static const double cosine[] = {1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800,
                                    1. / 479001600, -1. / 87178291200, 1. / 20922789888000};
    double radial[LANES] ALIGNED;
    uint64_t angular[LANES] ALIGNED;
    FOR(l, LANES) radial[l] = unit(next(streams, l)), angular[l] = next(streams, l);
    FOR(l, LANES) {
        uint64_t bits = as_bits(radial[l]) + (0x3ff0000000000000 - 0x3fe6a09e667f3bcd);
        double exponent = as_double(bits >> 52 | 0x433ull << 52) - (0x1p52 + 1023);
        double m = as_double((bits & 0xfffffffffffff) + 0x3fe6a09e667f3bcd);
        double s = (m - 1) / (m + 1), series = 2.0 / 19;
        UNROLLED FOR(j, 9) series = series * (s * s) + 2.0 / (17 - 2 * j);
        radial[l] = -2 * (exponent * M_LN2 + s * series);
    }
    FOR(l, LANES) {
        double radius = as_double(as_bits(sqrt(radial[l])) ^ angular[l] << 63);
        double angle = (unit(angular[l]) - 0.5) * M_PI_2, s = sine[7], c = cosine[8];
        UNROLLED FOR(j, 7) s = s * (angle * angle) + sine[6 - j];
        UNROLLED FOR(j, 8) c = c * (angle * angle) + cosine[7 - j];
        uint64_t swap = -(angular[l] >> 1 & 1) & (as_bits(s * angle) ^ as_bits(c));
        z[l] = radius * as_double(as_bits(c) ^ swap);
        z[LANES + l] = radius * as_double(as_bits(s * angle) ^ swap);
    }
}

INLINE double lms(int members, int steps, int d, double gain) { /* mean of |w - 1|^2 */
    double sum = 0;
    FOR(block, members / LANES) {
        double w[8][LANES] ALIGNED = {0}, z[18 * LANES] ALIGNED;
        Streams streams;
        seed(&streams, block);
        for (int n = 0; n < steps; n += 2) { /* two steps at a time use every normal */
            FOR(k, d + 1) normals(&streams, z + 2 * LANES * k);
            FOR(half, 2) {
                const double *x = z + half * (d + 1) * LANES;
                FOR(l, LANES) {
                    double error = 0.5 * x[d * LANES + l];
                    UNROLLED FOR(k, d) error += (1 - w[k][l]) * x[k * LANES + l];
                    UNROLLED FOR(k, d) w[k][l] += gain * error * x[k * LANES + l];
                }
            }
        }
        FOR(k, d) FOR(l, LANES) sum += (w[k][l] - 1) * (w[k][l] - 1);
    }
    return sum / members;
}

double scalar_lms(int members, int steps) { return lms(members, steps, 1, 0.05); }
double vector_lms(int members, int steps) { return lms(members, steps, 8, 0.02); }

double logistic(int members, int steps, int rows, const double table[][9]) { /* mean of |w|^2 */
    double sum = 0;
    FOR(block, members / LANES) {
        double w[8][LANES] ALIGNED = {0}, x[9][LANES] ALIGNED;
        int row[LANES] ALIGNED;
        Streams streams;
        seed(&streams, block);
        FOR(n, steps) {
            FOR(l, LANES) row[l] = rows * unit(next(&streams, l));
            FOR(l, LANES) UNROLLED FOR(k, 9) x[k][l] = table[row[l]][k];
            FOR(l, LANES) {
                double score = 0;
                UNROLLED FOR(k, 8) score += w[k][l] * x[k][l];
                double error = 0.05 * (x[8][l] - 1 / (1 + exp(-score)));
                UNROLLED FOR(k, 8) w[k][l] += error * x[k][l];
            }
        }
        FOR(k, 8) FOR(l, LANES) sum += w[k][l] * w[k][l];
    }
    return sum / members;
}
