// An optimizer keeps part of its state on this machine: step counts in CPU tensors, and the dicts
// that say which tensors it has made. While a step runs, these are looked at before each remote op,
// and every change goes into the undo log. So after a failure they are as they were at the failed
// op.
#pragma once

namespace teletensor::device {

// Both are for this thread's steps, and need no GIL. Being thorough takes time in proportion to
// the number of parameters.
void observe_optimizers(bool is_thorough);
void stop_watching_optimizers();

}  // namespace teletensor::device
