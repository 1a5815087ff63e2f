#include "links.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace simulator {
namespace {

// A send needs no receiver while it fits the connection's buffers.
constexpr size_t kBufferedBytes = 64 << 10;
constexpr long kBufferedMessages = 8;
constexpr int kPollMilliseconds = 20;
constexpr std::chrono::milliseconds kProxyDelay(20);

struct Header {
  int64_t channel;  // From kChannels on, it says that a message was read.
  size_t bytes;
};

int open_socket(const std::string& name, int rank, int (*how)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{AF_UNIX};
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s/%d", name.c_str(), rank);
  const int opened = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (how(opened, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0) return opened;
  ::close(opened);
  return -1;
}

}  // namespace

bool Links::connect() {
  const int listener = open_socket(name_, rank_, bind);
  listen(listener, SOMAXCONN);
  int lower = 0, higher = rank_ + 1;
  while (!aborted_ && (lower < rank_ || higher < int(peers_.size()))) {
    int rank = rank_, socket;
    if (lower < rank_ && (socket = open_socket(name_, lower, ::connect)) >= 0) {
      move(peers_[lower++].socket = socket, reinterpret_cast<char*>(&rank), sizeof rank, true);
    } else if ((socket = accept4(listener, 0, 0, SOCK_CLOEXEC | SOCK_NONBLOCK)) >= 0) {
      if (move(socket, reinterpret_cast<char*>(&rank), sizeof rank, false))
        peers_[rank].socket = socket, ++higher;
    } else {
      usleep(1000);
    }
  }
  ::close(listener);
  receiver_ = std::thread([this] { receive(); });
  return !aborted_;
}

bool Links::meet(int peer, Channel theirs, std::string* said) {
  std::unique_lock lock(mutex_);
  auto& arrived = peers_[peer].arrived[theirs];
  changed_.wait(lock, [&] { return aborted_ || peers_[peer].gone || !arrived.empty(); });
  if (aborted_ || arrived.empty()) return false;
  if (said) *said = arrived.front();
  return true;
}

bool Links::exchange(Channel channel, const std::vector<Piece>& sends,
                     std::vector<Piece> receives) {
  const long number = channel == kCollectives ? ++collectives_ : 0;
  if (aborted_) return advance_peers(channel, number, sends, receives), false;
  for (const Piece& piece : sends) send(channel, piece);
  const auto next_receive = [&] {
    std::set<int> passed;
    return std::find_if(receives.begin(), receives.end(), [&](const Piece& piece) {
      const auto& arrived = peers_[piece.peer].arrived[channel];
      return passed.insert(piece.peer).second && !arrived.empty() &&
             arrived.front().size() == piece.bytes;
    });
  };
  const auto is_sent = [&](const Piece& send) {
    return peers_[send.peer].unread[channel] <=
           (send.bytes <= kBufferedBytes ? kBufferedMessages : 0);
  };
  for (std::unique_lock lock(mutex_); !aborted_;) {
    if (skipped_.count(number)) return false;
    if (const auto piece = next_receive(); piece != receives.end()) {
      const int peer = piece->peer;
      auto& arrived = peers_[peer].arrived[channel];
      arrived.front().copy(piece->data, piece->bytes);
      arrived.pop_front();
      receives.erase(piece);
      lock.unlock();
      post(peer, kChannels + channel);
      lock.lock();
    } else if (receives.empty() && std::all_of(sends.begin(), sends.end(), is_sent)) {
      return true;
    } else {
      changed_.wait(lock);
    }
  }
  return advance_peers(channel, number, {}, receives), false;
}

void Links::advance_peers(Channel channel, long number, const std::vector<Piece>& unsent,
                          const std::vector<Piece>& unread) {
  if (channel == kCollectives) {
    for (size_t peer = 0; peer < peers_.size(); ++peer)
      write(peer, kSkipped, reinterpret_cast<char*>(&number), sizeof number);
    return;
  }
  for (const Piece& piece : unsent)
    write(piece.peer, channel, std::string(piece.bytes, kGarbage).data(), piece.bytes);
  for (const Piece& piece : unread) write(piece.peer, kChannels + channel, nullptr, 0);
}

void Links::send(Channel channel, const Piece& piece) {
  if (channel != kTransfers || !peers_[piece.peer].remote)
    return post(piece.peer, channel, piece.data, piece.bytes);
  const std::lock_guard lock(mutex_);
  ++peers_[piece.peer].unread[channel];
  proxied_.emplace_back(piece.peer, std::string(piece.data, piece.bytes));
  if (!proxy_.joinable()) proxy_ = std::thread([this] { forward(); });
  changed_.notify_all();
}

void Links::forward() {
  for (std::unique_lock lock(mutex_);;) {
    changed_.wait(lock, [&] { return aborted_ || !proxied_.empty(); });
    if (changed_.wait_for(lock, kProxyDelay, [&] { return aborted_.load(); })) return;
    for (; !proxied_.empty() && !aborted_; proxied_.pop_front()) {
      const auto& [peer, message] = proxied_.front();
      lock.unlock();
      write(peer, kTransfers, message.data(), message.size());
      lock.lock();
    }
    changed_.notify_all();
  }
}

void Links::flush() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return aborted_ || proxied_.empty(); });
}

void Links::post(int peer, int channel, const char* data, size_t bytes) {
  if (channel < kChannels) {
    const std::lock_guard lock(mutex_);
    ++peers_[peer].unread[channel];
  }
  write(peer, channel, data, bytes);
}

void Links::write(int peer, int channel, const char* data, size_t bytes) {
  if (peer == rank_) return deliver(peer, channel, std::string(data, data + bytes));
  Header header{channel, bytes};
  const std::lock_guard lock(peers_[peer].writing);
  const int socket = peers_[peer].socket;
  if (!move(socket, reinterpret_cast<char*>(&header), sizeof header, true) ||
      !move(socket, const_cast<char*>(data), bytes, true))
    shutdown(socket, SHUT_WR);  // Nothing may follow half a message.
}

void Links::abort() {
  const std::lock_guard lock(mutex_);
  aborted_ = true;
  changed_.notify_all();
}

void Links::close() {
  abort();
  closed_ = true;
  if (proxy_.joinable()) proxy_.join();
  for (Peer& peer : peers_) shutdown(peer.socket, SHUT_RDWR);
  if (receiver_.joinable()) receiver_.join();
  for (Peer& peer : peers_) ::close(std::exchange(peer.socket, -1));
}

void Links::deliver(int peer, int channel, std::string message) {
  const std::lock_guard lock(mutex_);
  if (channel == kSkipped) {
    skipped_.insert(*reinterpret_cast<const long*>(message.data()));
  } else if (channel < kChannels) {
    peers_[peer].arrived[channel].push_back(std::move(message));
  } else {
    --peers_[peer].unread[channel - kChannels];
  }
  changed_.notify_all();
}

void Links::receive() {
  pthread_setname_np(pthread_self(), "simulated-nccl");
  std::vector<pollfd> sockets;
  for (const Peer& peer : peers_) sockets.push_back({peer.socket, POLLIN, 0});
  while (!closed_) {
    if (poll(sockets.data(), sockets.size(), kPollMilliseconds) <= 0) continue;
    for (size_t peer = 0; peer < sockets.size(); ++peer) {
      if (!sockets[peer].revents) continue;
      Header header;
      if (move(sockets[peer].fd, reinterpret_cast<char*>(&header), sizeof header, false)) {
        std::string message(header.bytes, 0);
        if (move(sockets[peer].fd, message.data(), header.bytes, false)) {
          deliver(peer, header.channel, std::move(message));
          continue;
        }
      }
      const std::lock_guard lock(mutex_);
      peers_[peer].gone = true, sockets[peer].fd = -1;
      changed_.notify_all();
    }
  }
}

bool Links::move(int socket, char* data, size_t bytes, bool sending) {
  while (bytes) {
    const ssize_t moved =
        sending ? ::send(socket, data, bytes, MSG_NOSIGNAL) : recv(socket, data, bytes, 0);
    if (moved > 0) {
      data += moved, bytes -= moved;
    } else if (moved == 0 || (errno != EAGAIN && errno != EINTR)) {
      return false;
    } else {
      pollfd ready{socket, short(sending ? POLLOUT : POLLIN), 0};
      if (!poll(&ready, 1, kPollMilliseconds) && aborted_) return false;
    }
  }
  return !bytes;
}

}  // namespace simulator
