// This makes `remote` PyTorch's PrivateUse1 device. It can't be undone, and it changes what PyTorch
// takes for the process's accelerator, so it waits for the first connection.
#pragma once

namespace teletensor::device {

void install();

}  // namespace teletensor::device
