// A kernel that lets the next one start at once, and writes its input only milliseconds later.
#pragma once

namespace g8::test {

void copy_late(int* target, const int* source, int count);

}  // namespace g8::test
