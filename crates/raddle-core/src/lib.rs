//! Tensors, operators, plans, programs, devices and the checker.
