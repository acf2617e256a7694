// A query of zeros attends equally to every key, and so gets the mean of the values.
#include <cattn.h>

#include <iostream>

int main() {
    const float q[]{0}, k[]{1, 2}, v[]{10, 20};
    float out[1]{};
    cattn_attention problem{};
    problem.size = sizeof problem;
    problem.q = cattn_dense(q, CATTN_F32, 1, 1, 1, 1);
    problem.k = cattn_dense(k, CATTN_F32, 1, 2, 1, 1);
    problem.v = cattn_dense(v, CATTN_F32, 1, 2, 1, 1);
    problem.out = cattn_dense(out, CATTN_F32, 1, 1, 1, 1);
    if (cattn_forward(&problem, nullptr) != CATTN_OK) {
        std::cerr << cattn_last_error() << '\n';
        return 1;
    }
    std::cout << out[0] << '\n';
}
