// Moves scattered KV blocks through a socket, straight out of one pool and into another.
#include <poll.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <memory>
#include <mutex>
#include <system_error>
#include <unordered_map>
#include <vector>

#include "rows.h"

namespace baton {
namespace {

constexpr size_t kMaxIovecs = 1024;  // IOV_MAX

[[noreturn]] void fail(int number) { throw std::system_error(number, std::generic_category()); }

// The byte ranges that are still to be sent or filled. Adjacent ranges are merged.
class IoVector {
 public:
  void add(uint8_t* data, size_t size) {
    iovec* last = pieces_.empty() ? nullptr : &pieces_.back();
    if (last && static_cast<uint8_t*>(last->iov_base) + last->iov_len == data) {
      last->iov_len += size;
    } else {
      pieces_.push_back({data, size});
    }
    remaining += size;
  }

  // Each moves what the socket allows without blocking, and returns false if that was nothing.
  bool send_some(int socket) {
    const msghdr message = next();
    return advance(sendmsg(socket, &message, MSG_DONTWAIT));  // Python ignores SIGPIPE
  }
  bool receive_some(int socket) {
    msghdr message = next();
    return advance(recvmsg(socket, &message, MSG_DONTWAIT));
  }

  size_t remaining = 0;

 private:
  msghdr next() {
    msghdr message{};
    message.msg_iov = &pieces_[first_];
    message.msg_iovlen = std::min(pieces_.size() - first_, kMaxIovecs);
    return message;
  }

  bool advance(ssize_t moved) {
    if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (moved <= 0) fail(moved ? errno : ECONNRESET);
    remaining -= moved;
    while (moved) {
      iovec& piece = pieces_[first_];
      const size_t used = std::min<size_t>(moved, piece.iov_len);
      piece.iov_base = static_cast<uint8_t*>(piece.iov_base) + used;
      moved -= used;
      if (!(piece.iov_len -= used)) ++first_;
    }
    return true;
  }

  std::vector<iovec> pieces_;
  size_t first_ = 0;
};

void wait_for(int socket, short event, double timeout_s) {
  pollfd wanted{socket, event, 0};
  const int ready = poll(&wanted, 1, static_cast<int>(timeout_s * 1000));
  if (ready == 0) fail(ETIMEDOUT);
  if (ready < 0 && errno != EINTR) fail(errno);
}

void fill(int socket, IoVector& pieces, double timeout_s) {
  while (pieces.remaining) {
    if (!pieces.receive_some(socket)) wait_for(socket, POLLIN, timeout_s);
  }
}

void discard(int socket, size_t size, double timeout_s) {
  std::vector<uint8_t> scratch(std::min<size_t>(size, 1 << 18));
  for (; size; size -= std::min(size, scratch.size())) {
    IoVector pieces;
    pieces.add(scratch.data(), std::min(size, scratch.size()));
    fill(socket, pieces, timeout_s);
  }
}

IoVector io_vector_of(const py::array& array, const Array<int32_t>& blocks) {
  const Rows rows(array);
  rows.check(blocks);
  IoVector pieces;
  for (int64_t layer = 0; layer < rows.layers; ++layer) {
    for (py::ssize_t i = 0; i < blocks.size(); ++i) {
      pieces.add(rows.at(layer, blocks.data()[i]), rows.size);
    }
  }
  return pieces;
}

void send_rows(int socket, py::array rows, Array<int32_t> blocks, double timeout_s) {
  IoVector pieces = io_vector_of(rows, blocks);
  py::gil_scoped_release unlocked;
  while (pieces.remaining) {
    if (!pieces.send_some(socket)) wait_for(socket, POLLOUT, timeout_s);
  }
}

void receive_rows(int socket, py::array rows, Array<int32_t> blocks, double timeout_s) {
  IoVector pieces = io_vector_of(rows, blocks);
  py::gil_scoped_release unlocked;
  fill(socket, pieces, timeout_s);
}

// Writes received blocks into a pool only while their grant is in force. The GIL guards its table.
class Gate {
 public:
  void allow(uint64_t grant, Array<int32_t> blocks) {
    auto permit = permits_[grant] = std::make_shared<Permit>();
    permit->blocks.assign(blocks.data(), blocks.data() + blocks.size());
    std::sort(permit->blocks.begin(), permit->blocks.end());
  }

  // Ends a grant. Once this returns, nothing more is written under it. It waits for no peer.
  void forbid(uint64_t grant) {
    auto entry = permits_.extract(grant);
    if (!entry) return;
    entry.mapped()->in_force = false;
    py::gil_scoped_release unlocked;
    std::lock_guard<std::mutex> last_write(entry.mapped()->writing);
  }

  Array<bool> in_force(Array<uint64_t> grants, Array<int32_t> blocks) const {
    const auto permits = look_up(grants, blocks);
    Array<bool> result(permits.size());
    std::transform(permits.begin(), permits.end(), result.mutable_data(),
                   [](const auto& permit) { return permit != nullptr; });
    return result;
  }

  // Reads each block into its place. One whose grant has ended is read and thrown away, since
  // other requests' blocks follow it.
  void receive(int socket, py::array array, Array<uint64_t> grants, Array<int32_t> blocks,
               double timeout_s) const {
    const Rows rows(array);
    rows.check(blocks);
    const auto permits = look_up(grants, blocks);
    const int32_t* ids = blocks.data();

    py::gil_scoped_release unlocked;
    for (int64_t layer = 0; layer < rows.layers; ++layer) {
      for (size_t i = 0; i < permits.size();) {
        Permit* permit = permits[i].get();
        IoVector pieces;
        for (; i < permits.size() && permits[i].get() == permit; ++i) {
          pieces.add(rows.at(layer, ids[i]), rows.size);
        }
        while (permit && pieces.remaining) {
          std::unique_lock<std::mutex> writing(permit->writing);
          if (!permit->in_force) break;
          const bool moved = pieces.receive_some(socket);
          writing.unlock();
          if (!moved) wait_for(socket, POLLIN, timeout_s);
        }
        discard(socket, pieces.remaining, timeout_s);
      }
    }
  }

 private:
  struct Permit {
    std::vector<int32_t> blocks;  // sorted
    std::atomic<bool> in_force{true};
    std::mutex writing;  // held for one system call that cannot block
  };

  // Returns each block's permit, which is null if its grant is not in force.
  std::vector<std::shared_ptr<Permit>> look_up(const Array<uint64_t>& grants,
                                               const Array<int32_t>& blocks) const {
    require(grants.size() == blocks.size(), "grants and blocks differ in number");
    std::vector<std::shared_ptr<Permit>> permits(grants.size());
    for (size_t i = 0; i < permits.size(); ++i) {
      const auto found = permits_.find(grants.data()[i]);
      if (found == permits_.end()) continue;
      const auto& granted = found->second->blocks;
      require(std::binary_search(granted.begin(), granted.end(), blocks.data()[i]),
              "a block is not in its grant");
      permits[i] = found->second;
    }
    return permits;
  }

  std::unordered_map<uint64_t, std::shared_ptr<Permit>> permits_;
};

}  // namespace

void bind_sockets(py::module_& module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      errno = error.code().value();
      PyErr_SetFromErrno(PyExc_OSError);
    }
  });
  module.def("send_rows", send_rows);
  module.def("receive_rows", receive_rows);
  py::class_<Gate>(module, "Gate")
      .def(py::init<>())
      .def("allow", &Gate::allow)
      .def("forbid", &Gate::forbid)
      .def("in_force", &Gate::in_force)
      .def("receive", &Gate::receive);
}

}  // namespace baton
