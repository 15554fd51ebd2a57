//go:build pmix

package main

// #include "server.h"
import "C"

import (
	"fmt"
	"unsafe"
)

// infoList builds an array of PMIx's keys and values, which libpmix copies.
type infoList struct {
	list unsafe.Pointer
	err  error // the first
}

func newInfoList() *infoList { return &infoList{list: C.PMIx_Info_list_start()} }

// check turns a status of libpmix into an error.
func check(action string, status C.pmix_status_t) error {
	if status == C.PMIX_SUCCESS || status == C.PMIX_OPERATION_SUCCEEDED {
		return nil
	}
	return fmt.Errorf("libpmix cannot %s: %s", action, C.GoString(C.PMIx_Error_string(status)))
}

// cText is for one call of a function that keeps no pointer to it.
func cText(text string) *C.char { return (*C.char)(unsafe.Pointer(&append([]byte(text), 0)[0])) }

func (l *infoList) add(key string, value unsafe.Pointer, kind C.pmix_data_type_t) {
	if l.err == nil {
		l.err = check("take "+key, C.PMIx_Info_list_add(l.list, cText(key), value, kind))
	}
}

func (l *infoList) text(key, value string)   { l.add(key, unsafe.Pointer(cText(value)), C.PMIX_STRING) }
func (l *infoList) flag(key string, on bool) { l.add(key, unsafe.Pointer(&on), C.PMIX_BOOL) }
func (l *infoList) uint16(key string, n int) {
	l.add(key, unsafe.Pointer(new(uint16(n))), C.PMIX_UINT16)
}
func (l *infoList) uint32(key string, n int) {
	l.add(key, unsafe.Pointer(new(uint32(n))), C.PMIX_UINT32)
}
func (l *infoList) rank(key string, n int) {
	l.add(key, unsafe.Pointer(new(uint32(n))), C.PMIX_PROC_RANK)
}

// nest adds another list as one value, and frees that.
func (l *infoList) nest(key string, inner *infoList) {
	err := inner.use(func(array *C.pmix_data_array_t) error {
		l.add(key, unsafe.Pointer(array), C.PMIX_DATA_ARRAY)
		return nil
	})
	if l.err == nil {
		l.err = err
	}
}

// use gives the array to take, and then frees it and the list.
func (l *infoList) use(take func(*C.pmix_data_array_t) error) error {
	defer C.PMIx_Info_list_release(l.list)
	if l.err != nil {
		return l.err
	}
	var array C.pmix_data_array_t
	if err := check("make an array", C.PMIx_Info_list_convert(l.list, &array)); err != nil {
		return err
	}
	defer C.PMIx_Data_array_destruct(&array)
	return take(&array)
}
