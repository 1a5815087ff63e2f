// The connections among one communicator's ranks.
#pragma once

#include <atomic>
#include <thread>

#include "device.h"

namespace simulator {

// Messages keep their order within a channel, and nothing says which call they belong to.
enum Channel {
  kCollectives,
  kTransfers,
  kRing,
  kTree,
  kSending,
  kReceiving,
  kHello,
  kSkipped,  // The number of a collective that its sender has aborted.
  kChannels
};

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
  // An aborted `exchange` still advances its peers, whose own then end too, with garbage.
  bool connect();
  bool meet(int peer, Channel theirs, std::string* said = nullptr);
  bool exchange(Channel channel, const std::vector<Piece>& sends, std::vector<Piece> receives);

  void post(int peer, int channel, const char* data = nullptr, size_t bytes = 0);
  void put_on_another_host(int peer) { peers_[peer].remote = true; }
  bool is_on_another_host(int peer) const { return peers_[peer].remote; }
  void flush();  // Waits until the proxy has passed on every send.
  void abort();
  void close();
  bool aborted() const { return aborted_; }

 private:
  struct Peer {
    int socket = -1;
    bool gone = false, remote = false;
    std::mutex writing;
    std::deque<std::string> arrived[kChannels];
    long unread[kChannels] = {};  // Of what we sent.
  };

  void send(Channel channel, const Piece& piece);
  void advance_peers(Channel channel, long number, const std::vector<Piece>& unsent,
                     const std::vector<Piece>& unread);
  void write(int peer, int channel, const char* data, size_t bytes);
  void forward();
  void deliver(int peer, int channel, std::string message);
  void receive();
  bool move(int socket, char* data, size_t bytes, bool sending);

  const std::string name_;
  const int rank_;
  std::vector<Peer> peers_;
  std::atomic<bool> aborted_{false}, closed_{false};
  long collectives_ = 0;
  std::set<long> skipped_;
  std::deque<std::pair<int, std::string>> proxied_;  // Sends that have yet to leave this host.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::thread receiver_, proxy_;
};

}  // namespace simulator
