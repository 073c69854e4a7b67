// Whether strided views share memory.
#pragma once

#include <fusenorm/view.hpp>

namespace fusenorm {

// From the first byte to one past the last; 0 for a view without elements.
std::int64_t span(const ConstView& view);

// Throws if two elements of an output may lie at one address, as in an expanded tensor.
void require_distinct_elements(const char* name, const ConstView& output);

enum class Aliasing : std::uint8_t { forbidden, exact };

// Throws if the views share a byte, unless `allowed` is exact and they are the same elements.
// Views that interleave without touching, like the halves of a packed tensor, pass.
void require_apart(const char* name, const ConstView& output, const char* other_name,
                   const ConstView& other, Aliasing allowed);

}  // namespace fusenorm
