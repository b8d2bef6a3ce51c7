#include "shared/base/text.h"

#include "shared/backends/device_list.h"
#include "tests/cpp/expect_error.h"

namespace teletensor::testing {

TEST(Sizes, AreReadAsPeopleTypeThem) {
  for (const char* text : {"8GiB", "8 gib", "8g", " '8G'\r\n", "8192MiB", "8Gi"}) {
    EXPECT_EQ(parse_bytes(strip_pasted(text)), 8ULL << 30) << text;
  }
  EXPECT_EQ(parse_bytes("1.5GB"), 1'500'000'000U);
  EXPECT_EQ(parse_bytes("12b"), 12U);
}

TEST(Sizes, AreRefusedWithTheirCause) {
  expect_error(ErrorKind::kValue, "no unit", [] { parse_bytes("8"); });
  expect_error(ErrorKind::kValue, "unknown unit", [] { parse_bytes("1,5GB"); });
  expect_error(ErrorKind::kValue, "number", [] { parse_bytes("-1g"); });
  expect_error(ErrorKind::kValue, "number", [] { parse_bytes("1.2.3g"); });
  expect_error(ErrorKind::kValue, "range", [] { parse_bytes("99999999999t"); });
}

TEST(Text, ControlCharactersAreEscapedAndTheRestKept) {
  EXPECT_EQ(printable("a\n\x1b[2J\u009b\u00e9"), "a\\x0a\\x1b[2J\\u009b\u00e9");
}

TEST(DeviceLists, CountCpusAndNameGpus) {
  EXPECT_EQ(parse_devices(" CPU:3").size(), 3U);
  EXPECT_EQ(parse_devices("cuda:2, cuda:0").at(0).index, 2U);
  EXPECT_EQ(parse_devices("cuda:0,1").at(1).index, 1U);
  expect_error(ErrorKind::kValue, "count", [] { parse_devices("cpu:0"); });
  expect_error(ErrorKind::kValue, "twice", [] { parse_devices("cuda:1,1"); });
  expect_error(ErrorKind::kValue, "GPU numbers", [] { parse_devices("cuda:0,"); });
}

}  // namespace teletensor::testing
