#include "cuda/host/splice.h"

#include <string.h>

static bool starts_with(const char *text, const char *word) {
    return strncmp(text, word, strlen(word)) == 0;
}

/* Copies PTX up to `end`. The words that it replaces are those of ptx/warp.cuh. */
static void copy_code(Text *text, const Kernel *kernel, const Splice *splice, const char *code,
                      const char *end) {
    const char marker[] = "// MARKER ";
    const bool is_fp16 = kernel->variant.dtype == CATTN_F16;
    const char *words[][2] = {{"KERNEL", kernel->name},
                              {"DTYPE", is_fp16 ? "f16" : "bf16"},
                              {"IS_FP16", is_fp16 ? "1" : "0"}};
    const char *copied = code;
    for (const char *at = code; at && at < end; at = strpbrk(at + 1, "KDI/")) {
        if (starts_with(at, marker)) {
            cattn_write(text, copied, (size_t)(at - copied));
            cattn_expand_marker(text, splice, at + strlen(marker));
            copied = at = strchr(at, '\n');
        }
        for (size_t i = 0; i < sizeof words / sizeof *words; i++) {
            if (at < copied || !starts_with(at, words[i][0]))
                continue;
            cattn_write(text, copied, (size_t)(at - copied));
            cattn_write(text, words[i][1], strlen(words[i][1]));
            copied = at + strlen(words[i][0]);
        }
    }
    cattn_write(text, copied, (size_t)(end - copied));
}

/* The kernel gains its second parameter, and the markers' registers. */
Text cattn_splice(const Kernel *kernel, const Splice *splice) {
    const char *after_parameter = strchr(strstr(kernel->image, ".entry"), ')');
    const char *body = strchr(after_parameter, '{') + 1;
    Text text = {0};
    copy_code(&text, kernel, splice, kernel->image, after_parameter);
    cattn_print(&text, ", .param .align 8 .b8 functions[%zu]\n", sizeof(FunctionParams));
    copy_code(&text, kernel, splice, after_parameter, body);
    cattn_print(&text, "\n");
    cattn_declare_registers(&text, splice);
    copy_code(&text, kernel, splice, body, body + strlen(body));
    return text;
}
