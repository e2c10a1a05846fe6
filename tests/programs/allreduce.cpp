// Sums vectors over all ranks, at sizes that take each of UCX's protocols, and checks every element on every rank.

#include <mpi.h>

#include <cstdint>
#include <cstdio>
#include <vector>

namespace {

std::uint64_t contribution(int rank, int index) { return (rank + 1) * 0x9e3779b97f4a7c15 * (index + 1) >> 8; }

int wrong_elements(int rank, int ranks, int length) {
    std::vector<std::uint64_t> own(length);
    std::vector<std::uint64_t> sums(length);
    for (int index = 0; index < length; ++index) { own[index] = contribution(rank, index); }
    MPI_Allreduce(own.data(), sums.data(), length, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);

    int wrong = 0;
    for (int index = 0; index < length; ++index) {
        for (int other = 0; other < ranks; ++other) { sums[index] -= contribution(other, index); }
        wrong += sums[index] != 0;
    }
    return wrong;
}

}  // namespace

int main(int argc, char** argv) {
    MPI_Init(&argc, &argv);
    int rank = 0;
    int ranks = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    int wrong = 0;
    for (const int length : {1, 500, 20'000, 500'000}) { wrong += wrong_elements(rank, ranks, length); }
    std::printf("rank %d of %d: %d wrong\n", rank, ranks, wrong);
    MPI_Finalize();
    return wrong == 0 ? 0 : 1;
}
