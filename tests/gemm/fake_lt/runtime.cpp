// A runtime whose streams run at once, on the CPU, by a clock that only launches move.
#include "state.h"

using namespace fake;

Controls fake_controls;

struct FAKE_EVENT {
  float time = -1;
  bool awaited = false;
};

const char* EP_GPU(GetErrorString)(FakeError) { return "unknown error"; }
FakeError EP_GPU(GetLastError)() { return {}; }

FakeError EP_GPU(SetDevice)(int) {
  ENTER("SetDevice", FakeError);
  return {};
}

FakeError EP_GPU(GetDevice)(int* device) {
  ENTER("GetDevice", FakeError);
  *device = 0;
  return {};
}

FakeError EP_GPU(MemsetAsync)(void* memory, int value, size_t bytes, Stream*) {
  ENTER("MemsetAsync", FakeError);
  std::memset(memory, value, bytes);
  caches_empty = true;
  return {};
}

FakeError EP_GPU(StreamSynchronize)(Stream* stream) {
  ENTER("StreamSynchronize", FakeError);
  null_stream_busy &= stream != nullptr;
  return {};
}

FakeError EP_GPU(StreamIsCapturing)(Stream*, FakeCapture* status) {
  ENTER("StreamIsCapturing", FakeError);
  *status = FakeCapture(controls.capturing);
  return {};
}

FakeError EP_GPU(EventCreate)(Event** event) {
  ENTER("EventCreate", FakeError);
  create(event);
  return {};
}

FakeError EP_GPU(EventDestroy)(Event* event) {
  destroy(event);
  return {};
}

FakeError EP_GPU(EventRecord)(Event* event, Stream*) {
  ENTER("EventRecord", FakeError);
  *event = {fake::clock, false};
  return {};
}

FakeError EP_GPU(EventSynchronize)(Event* event) {
  ENTER("EventSynchronize", FakeError);
  require(!controls.capturing, "no wait during a capture");
  event->awaited = true;
  return {};
}

FakeError EP_GPU(EventElapsedTime)(float* elapsed, Event* start, Event* end) {
  ENTER("EventElapsedTime", FakeError);
  require(start->time >= 0 && end->awaited, "events are recorded and complete");
  *elapsed = end->time - start->time;
  return {};
}
