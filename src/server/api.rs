//! Every module API function that the module calls. A function that the server does not export is a
//! null pointer, whatever the server's version, so all are checked at load.

macro_rules! functions {
    ($($name:ident)*) => {
        pub use redis_module::raw::{$($name),*};

        /// Returns the names of the functions that this server does not export.
        pub fn find_missing() -> Vec<&'static str> {
            // SAFETY: the pointers are written once, at load, before this runs.
            let all = unsafe { [$((stringify!($name), { $name }.is_some())),*] };
            let missing = all.iter().filter(|(_, is_present)| !is_present);
            missing.map(|(name, _)| *name).collect()
        }
    };
}

functions! {
    RedisModule_Alloc
    RedisModule_CloseKey
    RedisModule_CreateCommand
    RedisModule_CreateDataType
    RedisModule_CreateString
    RedisModule_DefragAlloc
    RedisModule_DigestAddStringBuffer
    RedisModule_DigestEndSequence
    RedisModule_EmitAOF
    RedisModule_EventLoopAddOneShot
    RedisModule_Free
    RedisModule_FreeString
    RedisModule_GetAbsExpire
    RedisModule_GetApi
    RedisModule_GetCommand
    RedisModule_GetCommandKeys
    RedisModule_GetDbIdFromIO
    RedisModule_GetDbIdFromModuleKey
    RedisModule_GetDbIdFromOptCtx
    RedisModule_GetDetachedThreadSafeContext
    RedisModule_GetKeyNameFromIO
    RedisModule_GetKeyNameFromOptCtx
    RedisModule_GetRandomBytes
    RedisModule_GetServerVersion
    RedisModule_GetToDbIdFromOptCtx
    RedisModule_GetToKeyNameFromOptCtx
    RedisModule_HashGet
    RedisModule_HashSet
    RedisModule_KeyType
    RedisModule_Log
    RedisModule_Milliseconds
    RedisModule_ModuleTypeGetType
    RedisModule_ModuleTypeGetValue
    RedisModule_ModuleTypeSetValue
    RedisModule_NotifyKeyspaceEvent
    RedisModule_OpenKey
    RedisModule_Realloc
    RedisModule_Replicate
    RedisModule_ReplicateVerbatim
    RedisModule_ReplyWithArray
    RedisModule_ReplyWithLongLong
    RedisModule_ReplyWithMap
    RedisModule_ReplyWithNull
    RedisModule_ReplyWithSimpleString
    RedisModule_ReplyWithStringBuffer
    RedisModule_Scan
    RedisModule_ScanCursorCreate
    RedisModule_ScanCursorDestroy
    RedisModule_ScanCursorRestart
    RedisModule_ScanKey
    RedisModule_SelectDb
    RedisModule_SetAbsExpire
    RedisModule_SetCommandInfo
    RedisModule_SetModuleOptions
    RedisModule_SignalModifiedKey
    RedisModule_StringDMA
    RedisModule_StringPtrLen
    RedisModule_StringSet
    RedisModule_SubscribeToServerEvent
    RedisModule_UnlinkKey
    RedisModule_ValueLength

    // These are called through the safe functions of the `redis-module` crate.
    RedisModule_AvoidReplicaTraffic
    RedisModule_Call
    RedisModule_CallReplyStringPtr
    RedisModule_CallReplyType
    RedisModule_CreateTimer
    RedisModule_FreeCallReply
    RedisModule_GetContextFlags
    RedisModule_InfoAddFieldLongLong
    RedisModule_InfoAddFieldString
    RedisModule_InfoAddFieldULongLong
    RedisModule_InfoAddSection
    RedisModule_IsIOError
    RedisModule_LoadStringBuffer
    RedisModule_ReplyWithError
    RedisModule_SaveStringBuffer
}
