/* The workloads of large_models.py in plain C: a member at a time, with loops along its arrays.
 * Each returns the mean over members of the squared length of the first part.
 */
#include "ensembles.c" /* for its vectors of random numbers */

static double product(const double *a, const double *b, int size) {
    double sums[32] = {0}, total = 0; /* one sum would wait for each addition */
    int whole = size / 32 * 32;
    for (int i = 0; i < whole; i += 32) FOR(k, 32) sums[k] += a[i + k] * b[i + k];
    for (int i = whole; i < size; i++) total += a[i] * b[i];
    FOR(k, 32) total += sums[k];
    return total;
}

double wide_lms(int members, int steps) {
    static double w[4096] ALIGNED, x[4096] ALIGNED, noise[2 * LANES] ALIGNED;
    double sum = 0;
    FOR(member, members) {
        Streams streams;
        seed(&streams, member);
        memset(w, 0, sizeof w);
        FOR(n, steps) {
            if (n % (2 * LANES) == 0) normals(&streams, noise);
            FOR(block, 4096 / (2 * LANES)) normals(&streams, x + 2 * LANES * block);
            double error = noise[n % (2 * LANES)];
            FOR(i, 4096) error += x[i] - w[i] * x[i];
            FOR(i, 4096) w[i] += 1e-4 * error * x[i];
        }
        sum += product(w, w, 4096);
    }
    return sum / members;
}

double batch_logistic(int members, int steps, const double x[][30], const double y[][2]) {
    double sum = 0;
    FOR(member, members) {
        double w[30] = {0}, score[256], label[256];
        int rows[256];
        Streams streams;
        seed(&streams, member);
        FOR(n, steps) {
            double slope[30] = {0};
            FOR(block, 256 / LANES) FOR(l, LANES) rows[block * LANES + l] = 569 * unit(next(&streams, l));
            FOR(k, 256) {
                double own = 0;
                FOR(i, 30) own += x[rows[k]][i] * w[i];
                score[k] = own, label[k] = y[rows[k]][0];
            }
            FOR(k, 256) score[k] = label[k] - 1 / (1 + exp(-score[k]));
            FOR(k, 256) FOR(i, 30) slope[i] += score[k] * x[rows[k]][i];
            FOR(i, 30) w[i] += 0.1 / 256 * slope[i];
        }
        sum += product(w, w, 30);
    }
    return sum / members;
}

double network(int members, int steps, const double x[][784], const double y[][10],
               const double *first_start, const double *second_start) {
    static double first[784][32] ALIGNED, second[32][10] ALIGNED;
    double sum = 0;
    FOR(member, members) {
        Streams streams;
        seed(&streams, member);
        memcpy(first, first_start, sizeof first), memcpy(second, second_start, sizeof second);
        FOR(n, steps) {
            int row = 2000 * unit(next(&streams, 0));
            double hidden[32] = {0}, delta[32] = {0}, error[10] = {0}, total = 0;
            FOR(i, 784) FOR(j, 32) hidden[j] += x[row][i] * first[i][j];
            FOR(j, 32) hidden[j] = 1 - 2 / (exp(2 * hidden[j]) + 1);
            FOR(j, 32) FOR(k, 10) error[k] += hidden[j] * second[j][k];
            FOR(k, 10) error[k] = exp(error[k]), total += error[k];
            FOR(k, 10) error[k] = 0.01 * (y[row][k] - error[k] / total);
            FOR(j, 32) FOR(k, 10) delta[j] += second[j][k] * error[k];
            FOR(j, 32) delta[j] *= 1 - hidden[j] * hidden[j];
            FOR(j, 32) FOR(k, 10) second[j][k] += hidden[j] * error[k];
            FOR(i, 784) {
                double input = x[row][i];
                FOR(j, 32) first[i][j] += input * delta[j];
            }
        }
        sum += product(*first, *first, 784 * 32);
    }
    return sum / members;
}

double adam(int members, int steps, const double x[][64], const double y[][10],
            const double *first_start, const double *second_start) {
    enum { SIZE = 64 * 64 + 64 * 10 };
    static double w[SIZE] ALIGNED, q[SIZE] ALIGNED, mean[SIZE] ALIGNED, square[SIZE] ALIGNED;
    static double hidden[32][64] ALIGNED, delta[32][64] ALIGNED, error[32][10] ALIGNED;
    double *second = w + 64 * 64, sum = 0; /* by rows of 64, so that loops run along those */
    FOR(member, members) {
        Streams streams;
        seed(&streams, member);
        memcpy(w, first_start, 64 * 64 * sizeof *w);
        FOR(j, 64) FOR(k, 10) second[64 * k + j] = second_start[10 * j + k];
        memset(mean, 0, sizeof mean), memset(square, 0, sizeof square);
        FOR(n, steps) {
            int rows[32];
            FOR(b, 32) {
                rows[b] = 1797 * unit(next(&streams, 0));
                double field[64] = {0}, total = 0;
                FOR(i, 64) FOR(j, 64) field[j] += x[rows[b]][i] * w[64 * i + j];
                FOR(j, 64) hidden[b][j] = 1 - 2 / (exp(2 * field[j]) + 1);
                FOR(k, 10) error[b][k] = product(hidden[b], second + 64 * k, 64);
                FOR(k, 10) error[b][k] = exp(error[b][k]), total += error[b][k];
                FOR(k, 10) error[b][k] = (y[rows[b]][k] - error[b][k] / total) / 32;
                double back[64] = {0};
                FOR(k, 10) FOR(j, 64) back[j] += error[b][k] * second[64 * k + j];
                FOR(j, 64) delta[b][j] = back[j] * (1 - hidden[b][j] * hidden[b][j]);
            }
            FOR(i, 74) {
                double row[64] = {0};
                if (i < 64) FOR(b, 32) FOR(j, 64) row[j] += x[rows[b]][i] * delta[b][j];
                else FOR(b, 32) FOR(j, 64) row[j] += error[b][i - 64] * hidden[b][j];
                memcpy(q + 64 * i, row, sizeof row);
            }
            double gain = 0.001 / (1 - pow(0.9, n + 1)), scale = 1 / (1 - pow(0.999, n + 1));
            FOR(i, SIZE) {
                mean[i] = 0.9 * mean[i] + 0.1 * q[i];
                square[i] = 0.999 * square[i] + 0.001 * q[i] * q[i];
                w[i] += gain * mean[i] / (sqrt(scale * square[i]) + 1e-8);
            }
        }
        sum += product(w, w, 64 * 64);
    }
    return sum / members;
}

double rls(int members, int steps) {
    double sum = 0, x[2][64] ALIGNED, noise[2 * LANES] ALIGNED;
    FOR(member, members) {
        double w[64] ALIGNED = {0}, inverse[64][64] ALIGNED = {0}, direction[64] ALIGNED;
        Streams streams;
        seed(&streams, member);
        FOR(i, 64) inverse[i][i] = 1;
        FOR(n, steps) {
            if (n % (2 * LANES) == 0) normals(&streams, noise);
            if (n % 2 == 0) normals(&streams, *x);
            const double *own = x[n % 2];
            double error = noise[n % (2 * LANES)];
            FOR(i, 64) error += own[i] - w[i] * own[i];
            FOR(i, 64) direction[i] = product(inverse[i], own, 64);
            double factor = 1 / (0.99 + product(own, direction, 64));
            FOR(i, 64) w[i] += factor * error * direction[i];
            FOR(i, 64) FOR(j, 64)
                inverse[i][j] = (inverse[i][j] - factor * direction[i] * direction[j]) * (1 / 0.99);
        }
        sum += product(w, w, 64);
    }
    return sum / members;
}

double nlms(int members, int steps) {
    double sum = 0, z[2 * LANES] ALIGNED;
    FOR(member, members) {
        double w[1024] ALIGNED = {0}, line[1024] ALIGNED = {0};
        Streams streams;
        seed(&streams, member);
        FOR(n, steps) {
            if (n % LANES == 0) normals(&streams, z);
            double newest = 0.9 * line[0] + z[n % LANES], error = z[LANES + n % LANES], power = 1;
            memmove(line + 1, line, 1023 * sizeof *line);
            line[0] = newest;
            FOR(i, 1024) error += line[i] - w[i] * line[i], power += line[i] * line[i];
            FOR(i, 1024) w[i] += 0.5 * error / power * line[i];
        }
        sum += product(w, w, 1024);
    }
    return sum / members;
}
