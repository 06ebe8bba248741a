// Replaces the core's CPU kernels, so that nothing can fall back to them.
#include <cstdlib>

#include "../../core/cpu.h"

namespace ko::cpu {

void measure(const std::vector<Measured>&, const Buffer&, Executor) { abort(); }
void update_dense(const Update&, Executor) { abort(); }
void sum_dense(const Update&, const Buffer&, Executor) { abort(); }
void tabulate_dense(const Table&, const Buffer&, Executor) { abort(); }
void update_rows(const Update&, Executor) { abort(); }
void look_up(const Lookup&, Executor) { abort(); }

}  // namespace ko::cpu
