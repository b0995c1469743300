// The Python binding of `Tape`.
#include "tape.h"

namespace baton {
namespace {

py::object record(Tape& tape, const py::function& work) {
  struct Recording {
    Tape* const outer = Tape::recording;
    ~Recording() { Tape::recording = outer; }
  } until_return;
  Tape::recording = &tape;
  return work();
}

void replay(const Tape& tape) {
  py::gil_scoped_release unlocked;
  for (const auto& call : tape.calls) call();
}

}  // namespace

void bind_tape(py::module_& module) {
  py::class_<Tape>(module, "Tape").def(py::init()).def("record", record).def("replay", replay);
}

}  // namespace baton
