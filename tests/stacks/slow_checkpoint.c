/* tests/scripts/slow_checkpoint.py, for an MPI that has no Horovod. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static volatile sig_atomic_t told;

static void tell(int number) { told = 1; }

static int sum(int own) {
    int total;
    MPI_Allreduce(&own, &total, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    return total;
}

int main(int argc, char **argv) {
    if (atoi(getenv("HPCDL_ATTEMPT")) > 1) return 0;
    MPI_Init(&argc, &argv);
    signal(SIGTERM, tell);
    puts("working");
    fflush(stdout);
    while (!sum(told)) usleep(50000);
    for (int tenth = 0; tenth < 30; tenth++) usleep(100000);
    printf("saved with %d ranks\n", sum(1));
    MPI_Finalize();
    return 75;
}
