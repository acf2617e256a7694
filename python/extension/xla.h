/* The part of XLA's foreign function interface (FFI) that the handler uses. The interface is a
 * stable C ABI, so declaring it here lets a build without JAX serve every version of JAX. A test
 * compares these layouts and numbers with jaxlib's header.
 *
 * XLA owns most of these structs, and they are declared only up to the last member that is used. */
#ifndef CATTN_XLA_H
#define CATTN_XLA_H

#include <stddef.h>
#include <stdint.h>

enum { XLA_MAJOR = 0, XLA_MINOR = 3 };
enum { XLA_METADATA = 1 };       /* a kind of extension */
enum { XLA_STRING = 4 };         /* a kind of attribute */
enum { XLA_FITS_IN_GRAPHS = 1 }; /* a trait */
enum { XLA_INVALID = 3, XLA_EXHAUSTED = 8, XLA_UNIMPLEMENTED = 12, XLA_INTERNAL = 13 };

typedef struct XlaError XlaError;

typedef struct XlaExtension {
    size_t size;
    int32_t kind;
    struct XlaExtension *next;
} XlaExtension;

typedef struct XlaHead {
    size_t size;
    XlaExtension *extension;
} XlaHead;

typedef struct XlaVersion {
    XlaHead head;
    int32_t major, minor;
} XlaVersion;

typedef struct XlaMetadata {
    size_t size;
    XlaVersion version;
    uint32_t traits;
} XlaMetadata;

typedef struct XlaMetadataRequest {
    XlaExtension extension;
    XlaMetadata *metadata;
} XlaMetadataRequest;

typedef struct XlaErrorRequest {
    XlaHead head;
    const char *message;
    int32_t code;
} XlaErrorRequest;

typedef struct XlaStreamRequest {
    XlaHead head;
    void *context, *stream;
} XlaStreamRequest;

typedef struct XlaDeviceRequest {
    XlaHead head;
    void *context;
    int32_t ordinal;
} XlaDeviceRequest;

typedef struct XlaApi {
    XlaHead head;
    XlaVersion version;
    const void *internal;
    XlaError *(*create_error)(XlaErrorRequest *);
    void (*unused[3])(void);
    XlaError *(*get_stream)(XlaStreamRequest *);
    void (*unused_too[12])(void);
    XlaError *(*get_device)(XlaDeviceRequest *);
} XlaApi;

typedef struct XlaBuffer {
    XlaHead head;
    int32_t dtype;
    char *data;
    int64_t rank;
    const int64_t *shape;
} XlaBuffer;

typedef struct XlaBuffers {
    XlaHead head;
    int64_t count;
    const int32_t *kinds;
    const XlaBuffer *const *buffers;
} XlaBuffers;

typedef struct XlaString {
    const char *bytes;
    size_t size;
} XlaString;

/* They are sorted by name. */
typedef struct XlaAttributes {
    XlaHead head;
    int64_t count;
    const int32_t *kinds;
    const XlaString *const *names;
    const void *const *values;
} XlaAttributes;

typedef struct XlaFrame {
    XlaHead head;
    const XlaApi *api;
    void *context;
    int32_t stage;
    XlaBuffers operands, results;
    XlaAttributes attributes;
} XlaFrame;

#endif
