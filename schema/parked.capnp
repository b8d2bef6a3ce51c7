@0xd7f2a9c4815be360;
# A parked session, as its worker writes it and a worker of this or any later release reads it. Fields
# are only ever added. The version rises if an older release would misread the file.
#
# The file has the format of the store's entries, and two tensors of bytes: "session" is a flat message
# of this type, and "storages" has each storage's `savedBytes` in the order of the list.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("teletensor::wire");

using import "teletensor.capnp".Batch;
using import "teletensor.capnp".Failure;
using import "teletensor.capnp".Receipt;

const parkedVersion :UInt16 = 1;

struct ParkedSession {
  version @0 :UInt16;
  key @1 :Text;
  # The worker's own, as PEM.
  isNative @2 :Bool;
  backendState @3 :Data;

  storages @4 :List(Storage);
  failures @5 :Failures;
  decoder @6 :Decoder;
  programs @7 :List(Program);
  codeBytes @8 :UInt64;
  # Of the instructions that have run.
  replaysDone @9 :UInt64;
  passesDone @10 :UInt64;
  # Of the next instruction, if that is a `replay` which had begun.

  received @11 :UInt64;
  receipts @12 :List(Receipt);
  # Those that the client has not acknowledged. They end where the batches begin.
  batches @13 :List(Batch);
  # Those that have not run, up to `received`. Their code is not packed, and the first has only what
  # is left of it. A client that is still attached sends the others again, so only that one is kept.

  isDetached @14 :Bool;
  replays @15 :UInt64;

  struct Storage {
    id @0 :UInt32;
    device @1 :UInt32;
    sizeBytes @2 :UInt64;
    savedBytes @3 :UInt64;
    hasMemory @4 :Bool;
    isWritten @5 :Bool;
    poison @6 :UInt64;
    # A cause's number, or 0.
    bornAt @7 :UInt64;
    heldInIncident @8 :UInt64;
    file @9 :File;
  }

  struct File {
    name @0 :Text;
    fingerprint @1 :Data;
    # Of an entry. It is opened again by its name, and must not have changed.
    isDraft @2 :Bool;
    # Unless it resumes, its storage's saved bytes are the start of its body.
    headerBytes @3 :UInt64;
    bodyBytes @4 :UInt64;
    resumes @5 :Bool;
    # Such a draft stays in the store, and the fingerprint is of its blocks up to the position.
    position @6 :UInt64;
  }

  struct Failures {
    causes @0 :List(Numbered);
    open @1 :List(Incident);
    untold @2 :List(Numbered);
    # By thread.
    lastIncident @3 :UInt64;
    lastTaken @4 :UInt64;
    lastCause @5 :UInt64;
    thread @6 :UInt64;
    holds @7 :Bool;
  }

  struct Numbered {
    number @0 :UInt64;
    failure @1 :Failure;
  }

  struct Incident {
    number @0 :UInt64;
    thread @1 :UInt64;
    position @2 :UInt64;
    cause @3 :UInt64;
    skippedUpdates @4 :UInt64;
  }

  struct Decoder {
    signatures @0 :List(Signature);
    isRelative @1 :Bool;
    lastIds @2 :List(UInt32);
    # By opcode.
  }

  struct Signature {
    bytes @0 :Data;
    lastIds @1 :List(UInt32);
  }

  struct Program {
    number @0 :UInt64;
    bytes @1 :Data;
    isWhole @2 :Bool;
    bornAt @3 :List(UInt64);
    # Of each storage that it is bound to.
  }
}
