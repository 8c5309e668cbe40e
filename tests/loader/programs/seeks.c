// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Keeps seeks on the read-only file that are to an even offset and not relative.
 * The programs reach the same decision through prologues of different lengths. */
#include "common.h"

#define FMODE_WRITE 2
#define SEEK_CUR 1
#define DEV_NULL (1 << 20 | 3)

SUBPROGRAM int is_wanted(s64 offset, s64 whence)
{
	return !(offset & 1) && whence != SEEK_CUR;
}

SUBPROGRAM int keep(int error, int read_only, s64 offset, s64 whence)
{
	return !error && read_only && is_owner() && is_wanted(offset, whence);
}

SEC("func=null_lseek file->f_mode offset orig")
int as_in_perf(void *ctx, int error, u64 mode, s64 offset, s64 whence)
{
	return keep(error, !(mode & FMODE_WRITE), offset, whence);
}

/* Some kernels' BTF has no static functions. The others work there too. */
#define SEEK(arguments) SEC("?prototype=noop_llseek;" arguments)

SEEK("mode=null_lseek file->f_mode offset whence")
int by_mode(void *ctx, int error, u64 mode, s64 offset, s64 whence)
{
	return keep(error, !(mode & FMODE_WRITE), offset, whence);
}

SEEK("inode=null_lseek whence offset file->f_inode->i_rdev")
int by_inode(void *ctx, int error, s64 whence, s64 offset, u64 device)
{
	return keep(error, device == DEV_NULL, offset, whence);
}

SEEK("path=null_lseek offset file->f_path.dentry->d_inode->i_rdev whence")
int by_path(void *ctx, int error, s64 offset, u64 device, s64 whence)
{
	return keep(error, device == DEV_NULL, offset, whence);
}
