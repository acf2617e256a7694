/* cattn traffic: the model of traffic_model.h, for one shape. */
#include "commands.h"
#include "traffic_model.h"

#include <inttypes.h>
#include <stdio.h>

enum { STANDARD, TILED, TILED_CACHED, METHODS };

typedef struct Report {
    Shape shape;
    int64_t tile_queries, tile_keys;
    Machine machine;
    TileCount count;
    Traffic traffic[METHODS];
} Report;

static void print_json(const Report *report) {
    static const char *const names[] = {"standard", "tiled", "tiled_cached"};
    double entries = (double)(report->shape.queries * report->shape.keys);
    printf("{\n  \"score_entries\": %.0f,\n  \"score_numbers_moved\": %.0f,\n  \"tiles\": %.0f",
           entries, SCORE_PASSES * entries, report->count.tiles);
    for (int method = 0; method < METHODS; method++) {
        const Traffic *traffic = &report->traffic[method];
        Bound bound = bound_of(traffic, report->machine);
        printf(",\n  \"%s\": {\"once_bytes\": %.0f, \"intermediate_bytes\": %.0f, "
               "\"reread_bytes\": %.0f, \"total_bytes\": %.0f, \"flop\": %.0f, "
               "\"flop_per_byte\": %.9g, \"bound\": \"%s\", \"seconds\": %.9g}",
               names[method], traffic->once, traffic->intermediate, traffic->rereads,
               total_bytes(traffic), traffic->flop, bound.flop_per_byte,
               bound.by_memory ? "memory" : "arithmetic", bound.seconds);
    }
    puts("\n}");
}

static void print_table(const Report *report) {
    static const char *const labels[] = {
        "",      "Q, K, V, output once", "intermediate", "rereads of K and V",
        "total", "FLOP per byte",        "bound by",     "least time"};
    static const char *const titles[] = {"standard", "tiled, no cache", "tiled, cached"};
    for (size_t row = 0; row < COUNT(labels); row++) {
        printf("%-20s", labels[row]);
        for (int method = 0; method < METHODS; method++) {
            const Traffic *traffic = &report->traffic[method];
            Bound bound = bound_of(traffic, report->machine);
            const Text column[COUNT(labels)] = {
                text("%s", titles[method]),
                bytes_text(traffic->once),
                bytes_text(traffic->intermediate),
                bytes_text(traffic->rereads),
                bytes_text(total_bytes(traffic)),
                text("%.1f", bound.flop_per_byte),
                text("%s", bound.by_memory ? "memory" : "arithmetic"),
                seconds_text(bound.seconds),
            };
            printf("%17s", column[row].chars);
        }
        putchar('\n');
    }
}

static void print_report(const Report *report) {
    Machine machine = report->machine;
    double entries = (double)(report->shape.queries * report->shape.keys);
    printf("problem   %s\n", shape_text(&report->shape).chars);
    printf("machine   %g GB/s and %g TFLOP/s: bound by memory below %.1f FLOP per byte\n",
           machine.bytes_per_second * 1e-9, machine.flop_per_second * 1e-12,
           machine.flop_per_second / machine.bytes_per_second);
    printf("standard  a head's score matrix has %s entries; %d passes move %s numbers\n",
           count_text(entries).chars, SCORE_PASSES, count_text(SCORE_PASSES * entries).chars);
    printf("tiled     a head visits %s tiles of %" PRId64 " x %" PRId64
           " scores, and stores one LSE a query\n\n",
           count_text(report->count.tiles).chars, report->tile_queries, report->tile_keys);
    print_table(report);
}

int traffic_command(char **arguments) {
    Report report = {0};
    int64_t tile = 128;
    double gigabytes = 3350, teraflop = 989;
    bool json = false;
    const Option options[] = {
        {"--tile", "N", "queries in a tile (128)", .integer = &tile, .least = 1,
         .most = CATTN_MAX_TOKENS},
        {"--tile-keys", "N", "keys in a tile (as --tile)", .integer = &report.tile_keys, .least = 1,
         .most = CATTN_MAX_TOKENS},
        {"--bandwidth", "X", "of slow memory, in GB/s (3350, an H100 SXM's rating)",
         .rate = &gigabytes},
        {"--peak", "X", "arithmetic, in TFLOP/s (989, its rating for bf16 and fp16)",
         .rate = &teraflop},
        {"--json", NULL, "print exact numbers, as JSON", .given = &json},
        {0},
    };
    const Usage usage = {
        "traffic",
        "Models the bytes that attention moves to and from slow memory. It runs nothing.\n\n"
        "Both methods read Q, K and V and write the output. Standard attention also passes three\n"
        "times over the whole score matrix. Tiled attention stores one LSE a query instead, but\n"
        "each tile of queries reads again the keys and values that it sees. \"No cache\" charges\n"
        "all those rereads to slow memory, and \"cached\" none; a real kernel lies between.",
        {NULL, options}};
    report.shape = parse_shape(usage, arguments);
    report.tile_queries = tile;
    report.tile_keys = report.tile_keys ? report.tile_keys : tile;
    report.machine = (Machine){gigabytes * 1e9, teraflop * 1e12};

    report.count = count_tiles(&report.shape, report.tile_queries, report.tile_keys);
    report.traffic[STANDARD] = standard_traffic(&report.shape);
    report.traffic[TILED] = tiled_traffic(&report.shape, &report.count);
    report.traffic[TILED_CACHED] = report.traffic[TILED];
    report.traffic[TILED_CACHED].rereads = 0;
    (json ? print_json : print_report)(&report);
    return EXIT_SUCCESS;
}
