// What a proxy needs of a network: one-sided writes that announce themselves, in any order.
#pragma once

#include <cstdint>
#include <string>

namespace ep {

// Offsets count from the start of a rank's buffers.
struct Write {
  int peer;
  int64_t offset;
  int64_t far_offset;
  int64_t bytes;
  uint32_t label;  // what the peer is told once the bytes are there
  uint32_t id;     // what this end is told once the source may change
};

// Used by one thread at a time. No call may block. Failures throw std::runtime_error.
class Transport {
 public:
  class Listener {
   public:
    virtual void written(uint32_t id) = 0;
    virtual void write_failed(uint32_t id, const std::string& cause) = 0;
    // The label comes from the network, and may be anything.
    virtual void arrived(uint64_t label) = 0;

   protected:
    ~Listener() = default;
  };

  virtual ~Transport() = default;

  // Transports can talk to each other only if this is the same.
  virtual std::string kind() const = 0;
  virtual std::string address() const = 0;
  virtual void add_peer(int peer, const std::string& address) = 0;

  virtual int64_t largest_write() const = 0;
  // False if it must be tried again later.
  virtual bool write(const Write&) = 0;
  // Also drives the network. False if there was nothing to tell.
  virtual bool poll(Listener&) = 0;

  // Readable when `poll` has work, provided that `may_sleep` has just said so. -1 if there is none.
  virtual int descriptor() const = 0;
  virtual bool may_sleep() = 0;
};

}  // namespace ep
