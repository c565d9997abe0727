//! Decides what stays resident, what is compressed and what goes to flash.
