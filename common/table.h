// Aligned tables for the command line. Cells are escaped, so they may hold untrusted text.
//
//     Table *table = table_create("name|>size");
//     table_cell(table, "%s", name);
//     table_cell(table, "%d", size);
//     table_print(table, TABLE_PLAIN, stdout);
//     table_destroy(table);
#pragma once

#include <stdio.h>

typedef struct Table Table;
typedef enum { TABLE_PLAIN, TABLE_MARKDOWN } TableStyle;

// The headings are separated by '|'; one that starts with '>' has its column aligned to the right.
Table *table_create(const char *headings);
// Cells fill the rows from left to right.
void table_cell(Table *table, const char *format, ...) __attribute__((format(printf, 2, 3)));
void table_print(const Table *table, TableStyle style, FILE *stream);
void table_destroy(Table *table);
