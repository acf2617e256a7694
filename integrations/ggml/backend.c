/* What ggml loads: one device that computes attention in the CPU's own buffers. ggml's scheduler
 * moves an op to such a device wherever the device supports it, and copies nothing. */
#include "attend.h"

#include <ggml-backend-impl.h>
#include <ggml-impl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NAME "cattn"
#define DESCRIPTION "FlashAttention on the CPU"

/* Each new instance clears it, since llama.cpp hides the log of the dry run that it makes first. */
static atomic_flag has_warned = ATOMIC_FLAG_INIT;

/* For an instance that is told no count, such as that of a multimodal model's projector. */
static atomic_int latest_threads = GGML_DEFAULT_N_THREADS;

/* ---- An instance ----------------------------------------------------------------------------- */

typedef struct Instance {
    struct ggml_backend backend;
    Runner runner;
    int32_t own_threads; /* or 0 */
    int64_t calls;
} Instance;

static const char *backend_name(ggml_backend_t backend) {
    (void)backend;
    return NAME;
}

static void free_backend(ggml_backend_t backend) {
    Instance *instance = backend->context;
    if (instance->calls && getenv("CATTN_GGML_REPORT"))
        (void)fprintf(stderr, NAME ": %" PRId64 " attention calls\n", instance->calls);
    release_buffers(&instance->runner);
    free(instance);
}

static void set_threads(ggml_backend_t backend, int threads) {
    latest_threads = ((Instance *)backend->context)->own_threads = threads > 1 ? threads : 1;
}

static enum ggml_status compute_graph(ggml_backend_t backend, struct ggml_cgraph *graph) {
    Instance *instance = backend->context;
    instance->runner.threads = instance->own_threads ? instance->own_threads : latest_threads;
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        const struct ggml_tensor *node = ggml_graph_node(graph, i);
        if (ggml_op_is_empty(node->op) || ggml_is_empty(node) ||
            !(node->flags & GGML_TENSOR_FLAG_COMPUTE))
            continue;
        if (node->op != GGML_OP_FLASH_ATTN_EXT) {
            GGML_LOG_ERROR(NAME ": cannot compute %s\n", ggml_op_name(node->op));
            return GGML_STATUS_FAILED;
        }
        cattn_status status = attend(&instance->runner, read_op(node));
        if (status == CATTN_OUT_OF_MEMORY)
            return GGML_STATUS_ALLOC_FAILED;
        if (status != CATTN_OK) {
            GGML_LOG_ERROR(NAME ": %s: %s\n", node->name, cattn_last_error());
            return GGML_STATUS_FAILED;
        }
        instance->calls++;
    }
    return GGML_STATUS_SUCCESS;
}

static ggml_backend_t start_backend(ggml_backend_dev_t device, const char *options) {
    (void)options;
    static ggml_guid guid = "cattn attention";
    atomic_flag_clear(&has_warned);
    Instance *instance = malloc(sizeof *instance);
    if (!instance)
        return NULL;
    *instance = (Instance){.backend = {.guid = &guid,
                                       .iface = {.get_name = backend_name,
                                                 .free = free_backend,
                                                 .graph_compute = compute_graph},
                                       .device = device,
                                       .context = instance}};
    return &instance->backend;
}

/* ---- The device ------------------------------------------------------------------------------ */

static const char *device_name(ggml_backend_dev_t device) {
    (void)device;
    return NAME;
}

static const char *device_description(ggml_backend_dev_t device) {
    (void)device;
    return DESCRIPTION;
}

/* Zeros say that the device has no memory of its own. */
static void device_memory(ggml_backend_dev_t device, size_t *free_bytes, size_t *total_bytes) {
    (void)device;
    *free_bytes = *total_bytes = 0;
}

static enum ggml_backend_dev_type device_type(ggml_backend_dev_t device) {
    (void)device;
    return GGML_BACKEND_DEVICE_TYPE_ACCEL;
}

/* llama.cpp maps a model's file only if each of its devices can use memory in place, as the CPU. */
static void device_properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *props) {
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    if (cpu)
        ggml_backend_dev_get_props(cpu, props);
    *props = (struct ggml_backend_dev_props){
        .name = NAME, .description = DESCRIPTION, .type = device_type(device), .caps = props->caps};
}

static ggml_backend_buffer_type_t device_buffer_type(ggml_backend_dev_t device) {
    (void)device;
    return ggml_backend_cpu_buffer_type();
}

static ggml_backend_buffer_t wrap_memory(ggml_backend_dev_t device, void *memory, size_t bytes,
                                         size_t largest_tensor) {
    (void)device, (void)largest_tensor;
    return ggml_backend_cpu_buffer_from_ptr(memory, bytes);
}

static bool supports_buffer_type(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
    (void)device;
    return ggml_backend_buft_is_host(type);
}

static bool supports_op(ggml_backend_dev_t device, const struct ggml_tensor *node) {
    (void)device;
    if (node->op != GGML_OP_FLASH_ATTN_EXT)
        return ggml_op_is_empty(node->op);
    const char *reason = reason_to_decline(node);
    if (reason && !atomic_flag_test_and_set(&has_warned))
        GGML_LOG_WARN(NAME ": leaves attention to ggml, since %s. Run without cattn, or "
                           "llama.cpp may turn its own flash attention off.\n",
                      reason);
    return !reason;
}

/* ---- The registry's entry -------------------------------------------------------------------- */

static const char *entry_name(ggml_backend_reg_t entry) {
    (void)entry;
    return NAME;
}

static size_t count_devices(ggml_backend_reg_t entry) {
    (void)entry;
    return 1;
}

static ggml_backend_dev_t find_device(ggml_backend_reg_t entry, size_t index) {
    (void)index;
    return entry->context;
}

static void *find_function(ggml_backend_reg_t entry, const char *name) {
    (void)entry;
    return strcmp(name, "ggml_backend_set_n_threads") == 0 ? (void *)(uintptr_t)set_threads : NULL;
}

static struct ggml_backend_reg the_entry;

static struct ggml_backend_device the_device = {.iface = {.get_name = device_name,
                                                          .get_description = device_description,
                                                          .get_memory = device_memory,
                                                          .get_type = device_type,
                                                          .get_props = device_properties,
                                                          .init_backend = start_backend,
                                                          .get_buffer_type = device_buffer_type,
                                                          .buffer_from_host_ptr = wrap_memory,
                                                          .supports_op = supports_op,
                                                          .supports_buft = supports_buffer_type},
                                                .reg = &the_entry};

static struct ggml_backend_reg the_entry = {.api_version = GGML_BACKEND_API_VERSION,
                                            .iface = {.get_name = entry_name,
                                                      .get_device_count = count_devices,
                                                      .get_device = find_device,
                                                      .get_proc_address = find_function},
                                            .context = &the_device};

/* ggml's structs and the numbers of its ops change within one version of its interface. */
static bool fits_loaded_ggml(void) {
    const char *version = ggml_version();
    size_t length = strspn(version, "0123456789.");
    return length == strlen(BUILT_FOR_GGML) && strncmp(version, BUILT_FOR_GGML, length) == 0 &&
           strcmp(ggml_op_name(GGML_OP_FLASH_ATTN_EXT), "FLASH_ATTN_EXT") == 0;
}

CATTN_API ggml_backend_reg_t ggml_backend_init(void) {
    if (fits_loaded_ggml())
        return &the_entry;
    GGML_LOG_ERROR(NAME ": the back end was built for another ggml (%s) than this program's (%s). "
                        "Run `make ggml GGML=<this program's source>`.\n",
                   BUILT_FOR_GGML, ggml_version());
    return NULL;
}
