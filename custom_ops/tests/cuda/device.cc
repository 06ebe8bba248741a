#include "device.h"

void ko_register_cuda(decltype(&ko_measure) measure, decltype(&ko_update) update) {
  ko::testing::measure = measure;
  ko::testing::update = update;
}
