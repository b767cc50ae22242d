//! Neural-network operators.
