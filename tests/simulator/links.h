// The connections among one communicator's ranks.
#pragma once

#include <atomic>
#include <thread>

#include "device.h"

namespace simulator {

// Messages keep their order within a channel, and nothing says which call they belong to.
enum Channel { kCollectives, kTransfers, kRing, kTree, kSending, kReceiving, kHello, kChannels };

struct Piece {
  int peer;
  char* data;
  size_t bytes;
};

// Unix sockets in the abstract namespace, which leave nothing behind. Any thread may use it.
class Links {
 public:
  Links(std::string name, int rank, int size) : name_(name), rank_(rank), peers_(size) {}
  ~Links() { close(); }

  // These three give false once aborted. `meet` also does if a peer has gone, which a kernel
  // cannot tell: `exchange` then waits for ever, as it does for a message of the wrong size.
  bool connect();
  bool meet(int peer, Channel theirs, std::string* said = nullptr);
  bool exchange(Channel channel, const std::vector<Piece>& sends, std::vector<Piece> receives);

  void post(int peer, int channel, const char* data = nullptr, size_t bytes = 0);
  void abort();
  void close();
  bool aborted() const { return aborted_; }

 private:
  struct Peer {
    int socket = -1;
    bool gone = false;
    std::mutex writing;
    std::deque<std::string> arrived[kChannels];
    long unread[kChannels] = {};  // Of what we sent.
  };

  void deliver(int peer, int channel, std::string message);
  void receive();
  bool move(int socket, char* data, size_t bytes, bool sending);

  const std::string name_;
  const int rank_;
  std::vector<Peer> peers_;
  std::atomic<bool> aborted_{false};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::thread receiver_;
};

}  // namespace simulator
