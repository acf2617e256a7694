/* misuse address|undefined|thread: breaks a rule of the interface in a way that only that sanitizer
 * can see, and only from inside the library. tools/sanitize.sh expects it to be caught. */
#include <cattn.h>

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { TOKENS = 40, DIM = 16 };

static void *attend(void *problem) {
    return cattn_forward(problem, NULL) == CATTN_OK ? problem : NULL;
}

int main(int argc, char **argv) {
    static float input[TOKENS * DIM];
    const char *kind = argc == 2 ? argv[1] : "";
    float *out = malloc(sizeof input - (strcmp(kind, "address") == 0 ? sizeof *out : 0));
    cattn_tensor x = cattn_dense(input, CATTN_F32, 1, TOKENS, 1, DIM);
    cattn_attention problem = {.size = sizeof problem, .q = x, .k = x, .v = x, .out = x};
    problem.out.data = out;
    if (strcmp(kind, "undefined") == 0)
        memset(&problem.causal, 2, 1);

    pthread_t other;
    bool races = strcmp(kind, "thread") == 0 && pthread_create(&other, NULL, attend, &problem) == 0;
    attend(&problem);
    if (races)
        pthread_join(other, NULL);
    free(out);
    return EXIT_SUCCESS;
}
