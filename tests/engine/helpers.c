/* The calls that need no store. */
#include "rig.h"

RIG_SUITE(helpers);

Test(helpers, parse_size_reads_each_unit)
{
    const struct {
        const char *text;
        uint64_t bytes;
    } cases[] = {{"0", 0},
                 {"4096", 4096},
                 {"2KB", 2000},
                 {"2KiB", 2048},
                 {"2k", 2048},
                 {"3mb", 3000000},
                 {"512MiB", 536870912},
                 {"512mIB", 536870912},
                 {"0.5M", 524288},
                 {"1.5GB", 1500000000},
                 {"4.1GB", 4100000000},
                 {"1.5GiB", 1610612736},
                 {"4G", 4294967296},
                 {"2TB", 2000000000000},
                 {"2TiB", 2199023255552},
                 {"1t", 1099511627776},
                 {"9007199254740993", 9007199254740993}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint64_t bytes = 1;
        rig_case("\"%s\"", cases[i].text);
        OK(embtier_parse_size(cases[i].text, &bytes));
        REQUIRE(bytes == cases[i].bytes);
    }
}

Test(helpers, parse_size_quotes_what_is_not_a_size)
{
    const char *const texts[] = {"",      "MiB",         "-1",
                                 "-1GB",  "12 apples",   "1.2.3M",
                                 "nan",   "inf",         "1GiBiB",
                                 "1,5GB", "99999999TiB", "4XB",
                                 ".",     "1iB",         "18446744073709551616"};
    uint64_t bytes;
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        rig_case("\"%s\"", texts[i]);
        REFUSED(embtier_parse_size(texts[i], &bytes), EMBTIER_INVALID, texts[i]);
    }
    REFUSED(embtier_parse_size(NULL, &bytes), EMBTIER_INVALID, "");
    REFUSED(embtier_parse_size("1", NULL), EMBTIER_INVALID, "");
}

/* The values are from xxhsum -H3. Stored keys and seeds depend on them. */
Test(helpers, hash_text_is_xxh3)
{
    char long_text[1000];
    memset(long_text, 'x', sizeof long_text);
    REQUIRE(embtier_hash_text("", 0) == (int64_t)0x2d06800538d394c2U);
    REQUIRE(embtier_hash_text("users and more", 5) == (int64_t)0x4ce8a257f7c83669U);
    REQUIRE(embtier_hash_text("na\xc3\xafve\0id", 9) == (int64_t)0xe1095082d066029cU);
    REQUIRE(embtier_hash_text(long_text, sizeof long_text) == (int64_t)0xc0a4877b962cba82U);
}

Test(helpers, the_library_has_the_version_of_its_header)
{
    cr_assert_str_eq(embtier_version(), EMBTIER_VERSION);
}
