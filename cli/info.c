/* cattn info: what this machine and this build have. */
#include "commands.h"
#include "device.h"
#include "options.h"

#include <stdio.h>

static void print_device(Device device) {
    Text why;
    printf("  %-8s%s\n", device.name, device_text(&device).chars);
    if (!is_usable(&device, &why))
        printf("  %-8snot usable: %s\n", "", why.chars);
}

static void print_kernels(const char *title, cattn_backend backend) {
    printf("\n%s kernels:%s\n", title, cattn_kernel_name(backend, 0) ? "" : " none");
    for (int32_t i = 0; cattn_kernel_name(backend, i); i++)
        printf("  %s\n", cattn_kernel_name(backend, i));
}

int info_command(char **arguments) {
    const Usage usage = {"info", .about = "Lists this machine's devices and this build's kernels. "
                                          "If there is no GPU, it says why."};
    parse_options(&usage, arguments);

    printf("cattn %s\n\nDevices:\n", cattn_version());
    print_device(device_at(CATTN_CPU, 0));
    Text why;
    int32_t gpus = count_gpus(&why);
    if (gpus == 0)
        printf("  no GPU: %s\n", why.chars);
    for (int32_t ordinal = 0; ordinal < gpus; ordinal++)
        print_device(device_at(CATTN_CUDA, ordinal));
    print_kernels("CPU", CATTN_CPU);
    print_kernels("CUDA", CATTN_CUDA);
    return EXIT_SUCCESS;
}
