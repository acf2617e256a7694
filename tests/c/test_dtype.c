/* Conversions, over every 8-bit and 16-bit value and every boundary between two. */
#include "harness.h"

#include "base/dtype.h"

#include <float.h>
#include <math.h>

typedef struct Format {
    cattn_dtype dtype;
    int fraction_bits, bias;
    uint16_t infinity;
} Format;

static const Format formats[] = {{CATTN_BF16, 7, 127, 0x7f80}, {CATTN_F16, 10, 15, 0x7c00}};

enum { SIGN = 0x8000 };

/* By IEEE 754's definition. Infinity's bits give the number that would come after the largest. */
static double value_of(const Format *format, int bits) {
    int exponent = bits >> format->fraction_bits, one = 1 << format->fraction_bits;
    return ldexp(bits % one + (exponent ? one : 0),
                 (exponent ? exponent : 1) - format->bias - format->fraction_bits);
}

static float widen(const Format *format, int bits) {
    float wide;
    assert_int_equal(cattn_convert(&wide, CATTN_F32, &(uint16_t){(uint16_t)bits}, format->dtype, 1),
                     CATTN_OK);
    return wide;
}

static int narrow(const Format *format, float value) {
    uint16_t bits;
    assert_int_equal(cattn_convert(&bits, format->dtype, &value, CATTN_F32, 1), CATTN_OK);
    return bits;
}

static void assert_narrows(const Format *format, float value, int bits) {
    assert_int_equal(narrow(format, value), bits);
    assert_int_equal(narrow(format, -value), bits | SIGN);
}

TEST(every_value_widens_exactly) {
    for (const Format *f = formats; f < formats + COUNT(formats); f++) {
        for (int bits = 0; bits <= f->infinity; bits++) {
            float expected = bits == f->infinity ? INFINITY : (float)value_of(f, bits);
            assert_int_equal(bits_of_float(widen(f, bits)), bits_of_float(expected));
            assert_int_equal(bits_of_float(widen(f, bits | SIGN)), bits_of_float(-expected));
        }
        for (int bits = f->infinity + 1; bits < SIGN; bits++)
            assert_true(isnan(widen(f, bits)) && isnan(widen(f, bits | SIGN)));
    }
}

TEST(narrowing_rounds_to_nearest_even) {
    for (const Format *f = formats; f < formats + COUNT(formats); f++) {
        for (int bits = 0; bits < f->infinity; bits++) {
            float tie = (float)((value_of(f, bits) + value_of(f, bits + 1)) / 2);
            assert_narrows(f, (float)value_of(f, bits), bits);
            assert_narrows(f, nextafterf(tie, 0), bits);
            assert_narrows(f, tie, bits + bits % 2);
            assert_narrows(f, nextafterf(tie, INFINITY), bits + 1);
        }
        assert_narrows(f, FLT_TRUE_MIN, 0);
        assert_narrows(f, FLT_MAX, f->infinity);
        assert_narrows(f, INFINITY, f->infinity);
    }
}

TEST(a_nan_stays_a_nan) {
    const uint32_t nans[] = {0x7f800001, 0x7f808000, 0x7fc00000,
                             0x7fffffff, 0xff800001, 0xffffffff};
    for (const Format *f = formats; f < formats + COUNT(formats); f++)
        for (size_t i = 0; i < COUNT(nans); i++)
            assert_true((narrow(f, float_of_bits(nans[i])) & ~SIGN) > f->infinity);
}

TEST(arrays_convert_between_the_narrow_dtypes) {
    const uint16_t bf16[] = {0x3f80, 0xc020, 0x4780}, expected[] = {0x3c00, 0xc100, 0x7c00, 7};
    uint16_t f16[] = {7, 7, 7, 7};
    assert_int_equal(cattn_convert(f16, CATTN_F16, bf16, CATTN_BF16, 3), CATTN_OK);
    assert_memory_equal(f16, expected, sizeof f16);
}

static const Format fp8 = {CATTN_F8_E4M3, 3, 7, 0};

enum { FP8_SIGN = 0x80, FP8_LARGEST = 0x7e, FP8_NAN = 0x7f };

static void assert_narrows_to_fp8(float value, int bits) {
    uint8_t bytes[2];
    assert_int_equal(cattn_convert(bytes, CATTN_F8_E4M3, (float[]){value, -value}, CATTN_F32, 2),
                     CATTN_OK);
    assert_int_equal(bytes[0], bits);
    assert_int_equal(bytes[1], bits | FP8_SIGN);
}

TEST(every_fp8_value_widens_exactly) {
    assert_true(value_of(&fp8, FP8_LARGEST) == 448);
    for (int bits = 0; bits < 256; bits++) {
        float wide, size = (float)value_of(&fp8, bits & ~FP8_SIGN);
        assert_int_equal(
            cattn_convert(&wide, CATTN_F32, &(uint8_t){(uint8_t)bits}, CATTN_F8_E4M3, 1), CATTN_OK);
        if ((bits & ~FP8_SIGN) == FP8_NAN)
            assert_true(isnan(wide));
        else
            assert_int_equal(bits_of_float(wide), bits_of_float(bits & FP8_SIGN ? -size : size));
    }
}

TEST(an_infinity_becomes_nan_in_fp8) {
    uint8_t bytes[2];
    assert_int_equal(
        cattn_convert(bytes, CATTN_F8_E4M3, (float[]){INFINITY, -INFINITY}, CATTN_F32, 2),
        CATTN_OK);
    assert_int_equal(bytes[0] & bytes[1] & ~FP8_SIGN, FP8_NAN);
}

TEST(fp8_rounds_to_nearest_even_and_saturates) {
    for (int bits = 0; bits <= FP8_LARGEST; bits++) {
        float tie = (float)((value_of(&fp8, bits) + value_of(&fp8, bits + 1)) / 2);
        assert_narrows_to_fp8((float)value_of(&fp8, bits), bits);
        assert_narrows_to_fp8(nextafterf(tie, 0), bits);
        assert_narrows_to_fp8(tie, bits + bits % 2);
        assert_narrows_to_fp8(nextafterf(tie, INFINITY), bits + (bits < FP8_LARGEST));
    }
    assert_narrows_to_fp8(FLT_TRUE_MIN, 0);
    assert_narrows_to_fp8(FLT_MAX, FP8_LARGEST);
    assert_narrows_to_fp8(float_of_bits(0x7fc00001), FP8_NAN);
    assert_int_equal(cattn_dtype_bytes(CATTN_F8_E4M3), 1);
}

TEST(bad_arguments_are_named) {
    float x[2] = {0};
    assert_refused(cattn_convert(x, CATTN_ABSENT, x + 1, CATTN_F32, 1), CATTN_INVALID, "to_dtype");
    assert_refused(cattn_convert(x, CATTN_F32, NULL, CATTN_F32, 1), CATTN_INVALID, "from is");
    assert_refused(cattn_convert((char *)x + 1, CATTN_F16, x + 1, CATTN_F32, 1), CATTN_INVALID,
                   "to is");
    assert_int_equal(cattn_convert(NULL, CATTN_F16, NULL, CATTN_F32, 0), CATTN_OK);
    assert_int_equal(cattn_dtype_bytes(CATTN_ABSENT), 0);
    assert_null(cattn_dtype_name(CATTN_ABSENT));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_value_widens_exactly),
        cmocka_unit_test(narrowing_rounds_to_nearest_even),
        cmocka_unit_test(a_nan_stays_a_nan),
        cmocka_unit_test(arrays_convert_between_the_narrow_dtypes),
        cmocka_unit_test(every_fp8_value_widens_exactly),
        cmocka_unit_test(an_infinity_becomes_nan_in_fp8),
        cmocka_unit_test(fp8_rounds_to_nearest_even_and_saturates),
        cmocka_unit_test(bad_arguments_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
