/* Every process of a slice runs the code of these files, and most run no other. Right behind the ELF header, it comes
 * with the page fault that the loader takes anyway. */
SECTIONS
{
    .text.first : {
        */audit.o(.text* .rodata*) */image.o(.text* .rodata*) */tls.o(.text* .rodata*) */libc.o(.text*)
        */slices.o(.text* .rodata*) */bare.o(.text* .rodata*) */settings.o(.text* .rodata*)
        */command.o(.text* .rodata*) */file.o(.text* .rodata*) */grant.o(.text* .rodata*) */text.o(.text* .rodata*)
        */ledger_read.o(.text* .rodata*) */hip_devices.o(.text* .rodata*)
    }
}
INSERT BEFORE .text;

/* The data that every process writes fits in one page, if it starts on one. */
SECTIONS
{
    . = ALIGN(4096);
}
INSERT AFTER .eh_frame;
