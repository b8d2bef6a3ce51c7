executable('op-reference', 'op_reference.cpp', dependencies: core)
