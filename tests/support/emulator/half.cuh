// Replaces the kernels' header of this name, whose two conversions are PTX.
#pragma once

inline float to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
